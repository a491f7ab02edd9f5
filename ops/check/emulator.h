// Hardware (see runtime/cuda/machine.h) that runs the CUDA kernels on the host, thread by thread.
//
// Threads and blocks run backwards, and fresh memory holds rubbish, so that a kernel that leans on an
// order or on zeros goes wrong. Every array has its exact size, so that ASan sees any overrun.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "accumulate_knn/cuda.h"
#include "push_knn/cuda.h"
#include "radius_search/cuda.h"
#include "repulsion/cuda.h"
#include "runtime/cuda/machine.h"
#include "sample_farthest/cuda.h"
#include "select_knn/cuda.h"

namespace weightsvc::check {

constexpr char kRubbish = 0x7b;

struct EmulatedWarp {
  template <typename T>
  using PerLane = T[cuda::kLanes];

  template <typename Body>
  void each(Body body) const {
    for (int lane = cuda::kLanes - 1; lane >= 0; --lane) body(lane);
  }

  template <typename Test>
  uint32_t ballot(Test holds_for) const {
    uint32_t lanes = 0;
    each([&](int lane) { lanes |= (holds_for(lane) ? 1u : 0u) << lane; });
    return lanes;
  }

  template <typename Value>
  uint32_t lowest(Value value_of) const {
    uint32_t found = UINT32_MAX;
    each([&](int lane) { found = std::min<uint32_t>(found, value_of(lane)); });
    return found;
  }

  int number;
};

template <int kThreads>
struct EmulatedBlock {
  template <typename Body>
  void phase(Body body) const {
    for (int thread = kThreads - 1; thread >= 0; --thread) body(thread);
  }

  template <typename Body>
  void phase_in_warps(Body body) const {
    for (int number = kThreads / cuda::kLanes - 1; number >= 0; --number) body(EmulatedWarp{number});
  }

  int64_t index;
  char* shared;
};

struct EmulatedGpu {
  // How often the host has waited for the whole device, and how often for one stream.
  static inline thread_local int64_t fences = 0, stream_waits = 0;
  // How many kernels, sorts and copies each stream has been given.
  static inline thread_local std::map<Stream, int64_t> work_on;
  // A caller whose stream is not known may still be using what it has just handed out.
  static inline thread_local bool may_be_busy = false;

  void fence() const {
    ++fences;
    may_be_busy = false;
  }

  void copy_in(void* to, const void* from, size_t bytes) const {
    begin_work();
    std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
  }

  void copy_out(void* to, const void* from, size_t bytes) const {
    copy_in(to, from, bytes);
    ++stream_waits;
  }

  template <typename Kernel>
  void for_each(int64_t count, const Kernel& kernel) const {
    begin_work();
    for (int64_t i = count - 1; i >= 0; --i) kernel(i);
  }

  template <int kThreads, typename Kernel>
  void for_each_block(int64_t count, size_t shared_bytes, const Kernel& kernel) const {
    begin_work();
    if (shared_bytes > cuda::kMaxSharedBytes) throw std::runtime_error("too much shared memory");
    for (int64_t index = count - 1; index >= 0; --index) {
      std::vector<char> shared(shared_bytes, kRubbish);
      kernel(EmulatedBlock<kThreads>{index, shared.data()});
    }
  }

  using SortEntry = std::pair<uint64_t, int64_t>;

  static size_t sort_bytes(const cuda::Pairs& pairs, int, int) { return pairs.count * sizeof(SortEntry); }

  void sort(const cuda::Pairs& pairs, int first_bit, int end_bit, void* space, size_t) const {
    begin_work();
    auto* order = static_cast<SortEntry*>(space);
    for (int64_t i = 0; i < pairs.count; ++i) {
      order[i] = {pairs.keys[i] << (64 - end_bit) >> (64 - end_bit) >> first_bit, i};
    }
    std::sort(order, order + pairs.count);
    for (int64_t i = 0; i < pairs.count; ++i) {
      pairs.spare_keys[i] = pairs.keys[order[i].second];
      pairs.spare_values[i] = pairs.values[order[i].second];
    }
  }

  Stream stream;

 private:
  void begin_work() const {
    ++work_on[stream];
    if (may_be_busy) throw std::runtime_error("fresh memory was used before a fence");
  }
};

struct Emulator : cuda::DeviceOn<EmulatedGpu> {
  explicit Emulator(Allocate allocate, std::optional<Stream> callers_stream = {})
      : DeviceOn(
            [allocate = std::move(allocate), callers_stream](size_t bytes) {
              char* memory = static_cast<char*>(allocate(bytes));
              std::fill_n(memory, bytes, kRubbish);
              EmulatedGpu::may_be_busy = !callers_stream;
              return memory;
            },
            callers_stream) {}
};

}  // namespace weightsvc::check
