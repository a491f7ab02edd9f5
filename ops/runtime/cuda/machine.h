// What an op's `solve` plans its work on. Nothing runs before `finish` or `download`.
//
// The Hardware is gpu.cuh's, or that of check/emulator.h, which runs the same kernels on the host, one
// thread after the other. It is made from a Stream, on which these functions queue their work:
//
//   fence()                                   waits for all work on the device, on any stream
//   copy_in(to, from, bytes)                  from the host, in turn with the launches
//   copy_out(to, from, bytes)                 to the host; it waits for the stream
//   for_each, for_each_block                  as below
//   sort_bytes(pairs, first_bit, end_bit)     the space that this sort needs
//   sort(pairs, first_bit, end_bit, space, bytes)    into the pairs' spare arrays
#pragma once

#include <utility>
#include <vector>

#include "runtime/cuda/device.h"
#include "runtime/cuda/kernel.h"

namespace weightsvc::cuda {

// NaN fails both comparisons.
template <typename T>
struct FindOutside {
  const T* values;
  T lowest, highest;
  Fault check;
  Fault* fault;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    if (!(values[at] >= lowest && values[at] <= highest)) lower_atomically(fault, check | at);
  }
};

// The host learns of a bad value only at the end, so each kernel must know by itself not to trip over it.
template <typename Kernel>
struct UnlessFaulty {
  Kernel kernel;
  const Fault* fault;

  template <typename Work>
  WEIGHTSVC_KERNEL void operator()(const Work& work) const {
    if (fault == nullptr || *fault == kNoFault) kernel(work);
  }
};

template <typename Hardware>
class Machine {
 public:
  explicit Machine(Schedule& schedule)
      : schedule_(schedule), hardware_{schedule.callers_stream.value_or(nullptr)} {}

  // Scratch memory, which lasts as long as the op.
  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(schedule_.allocate(count * sizeof(T)));
  }

  template <typename T>
  T* upload(std::vector<T> values) {
    T* copy = allocate<T>(values.size());
    schedule_.uploads.push_back([copy, all = std::move(values), gpu = hardware_] {
      gpu.copy_in(copy, all.data(), all.size() * sizeof(T));
    });
    return copy;
  }

  // If a value lies above `highest` or is not a finite number, no later kernel runs, and
  // refuse(position, value) is called for the first.
  template <typename T, typename Refuse>
  void require_at_most(T highest, const T* values, int64_t count, Refuse refuse) {
    if (schedule_.fault == nullptr) schedule_.fault = upload(std::vector<Fault>{kNoFault});
    const FindOutside<T> find{values, std::numeric_limits<T>::lowest(), highest,
                              Fault{schedule_.refusals.size()} << kPositionBits, schedule_.fault};
    schedule_.launches.push_back([=, gpu = hardware_] { gpu.for_each(count, find); });
    schedule_.refusals.push_back([=, gpu = hardware_](int64_t position) {
      T value;
      gpu.copy_out(&value, values + position, sizeof value);
      refuse(position, value);
    });
  }

  // kernel(i) for each i below count, in any order.
  template <typename Kernel>
  void for_each(int64_t count, const Kernel& kernel) {
    const UnlessFaulty<Kernel> guarded{kernel, schedule_.fault};
    schedule_.launches.push_back([=, gpu = hardware_] { gpu.for_each(count, guarded); });
  }

  // kernel(block) for each of `count` blocks of Kernel::kThreads. A block has an `index` and `bytes` of
  // `shared` memory. `block.phase(body)` calls body(thread) on each of its threads and ends in a barrier.
  //
  // `block.phase_in_warps(body)` calls body(warp) on each of its warps instead. All lanes of a warp take the
  // same path through that body, and differ only within these calls:
  //
  //   warp.each(body)           body(lane) between two barriers; `Warp::PerLane<T>` carries values onward
  //   warp.ballot(test)         a bit for each lane for which test(lane) holds
  //   warp.lowest(value_of)     the lowest value_of(lane), which is a uint32_t
  template <typename Kernel>
  void for_each_block(int64_t count, size_t bytes, const Kernel& kernel) {
    const UnlessFaulty<Kernel> guarded{kernel, schedule_.fault};
    schedule_.launches.push_back(
        [=, gpu = hardware_] { gpu.template for_each_block<Kernel::kThreads>(count, bytes, guarded); });
  }

  // A stable sort by those bits of the keys.
  void sort(Pairs& pairs, int first_bit, int end_bit) {
    if (pairs.count == 0) return;
    const size_t bytes = hardware_.sort_bytes(pairs, first_bit, end_bit);
    if (bytes >= sort_bytes_) sort_space_ = allocate<char>(sort_bytes_ = bytes + 1);
    schedule_.launches.push_back(
        [=, space = sort_space_, gpu = hardware_] { gpu.sort(pairs, first_bit, end_bit, space, bytes); });
    std::swap(pairs.keys, pairs.spare_keys);
    std::swap(pairs.values, pairs.spare_values);
  }

  // Runs what has been planned, and returns values that it has computed.
  template <typename T>
  std::vector<T> download(const T* values, int64_t count) {
    finish();
    std::vector<T> copy(count);
    hardware_.copy_out(copy.data(), values, count * sizeof(T));
    return copy;
  }

  // Runs what has been planned, and throws if a check has found a bad value.
  void finish() {
    const Schedule planned = std::exchange(schedule_, Schedule(schedule_.allocate, schedule_.callers_stream));
    // On the caller's stream, the order of work protects inputs, outputs and scratch memory alike. On any
    // other, the inputs may not be ready, and the caller's own kernels may still use what it has handed out.
    const auto fence_unless_on_callers_stream = [&] {
      if (!planned.callers_stream) hardware_.fence();
    };
    fence_unless_on_callers_stream();
    try {
      for (const auto& upload : planned.uploads) upload();
      for (const auto& launch : planned.launches) launch();
    } catch (...) {
      fence_unless_on_callers_stream();  // earlier kernels must end before their memory is freed
      throw;
    }
    if (planned.fault == nullptr) return fence_unless_on_callers_stream();
    Fault fault;
    hardware_.copy_out(&fault, planned.fault, sizeof fault);
    if (fault != kNoFault)
      planned.refusals[fault >> kPositionBits](fault & ((Fault{1} << kPositionBits) - 1));
  }

 private:
  Schedule& schedule_;
  const Hardware hardware_;
  char* sort_space_ = nullptr;
  size_t sort_bytes_ = 0;
};

// Each op's cuda.cu instantiates these two for its problems and steps.
template <typename Hardware>
template <typename Problem>
void DeviceOn<Hardware>::plan(const Problem& problem) const {
  Machine<Hardware> machine(*schedule_);
  solve(machine, problem);
}

template <typename Hardware>
template <typename Step>
void DeviceOn<Hardware>::apply(const Step& step) const {
  Machine<Hardware>(*schedule_).for_each(step.count, step);
}

template <typename Hardware>
void DeviceOn<Hardware>::finish() const {
  Machine<Hardware>(*schedule_).finish();
}

}  // namespace weightsvc::cuda
