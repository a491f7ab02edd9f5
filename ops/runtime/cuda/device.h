// The CUDA kernels, for callers that nvcc does not compile. They know no framework.
#pragma once

#include <memory>
#include <utility>

#include "runtime/cuda/schedule.h"

namespace weightsvc::cuda {

// Runs under the rules of cpu::Device. machine.h defines what is only declared.
//
// Given the caller's stream, it queues its work there, and waits for that stream only to read a check's
// verdict or a size. Without one, `finish` waits for all earlier work on the GPU, and then for its own.
template <typename Hardware>
class DeviceOn {
 public:
  explicit DeviceOn(Allocate allocate, std::optional<Stream> callers_stream = {})
      : schedule_(std::make_shared<Schedule>(std::move(allocate), callers_stream)) {}

  template <typename Problem>
  void run(const Problem& problem) const {
    plan(problem);
    finish();
  }

  template <typename Problem>
  void plan(const Problem& problem) const;

  template <typename Step>
  void apply(const Step& step) const;

  void finish() const;

 private:
  std::shared_ptr<Schedule> schedule_;
};

// The calling thread's current GPU. A CUDA error throws std::runtime_error.
struct Gpu;
using Device = DeviceOn<Gpu>;

// Makes a card the calling thread's current GPU.
void make_current(int card);

}  // namespace weightsvc::cuda
