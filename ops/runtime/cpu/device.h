// The CPU as a device. It knows no framework.
#pragma once

#include "runtime/conventions.h"

namespace weightsvc::cpu {

// The caller vouches for shapes. Values are checked by the kernels: bad ones throw std::invalid_argument.
// Results do not depend on the number of threads, and any number of calls may run at once.
struct Device {
  // Its scratch space comes from the heap.
  explicit Device(const Allocate& = {}, std::optional<Stream> = {}) {}

  // The op's cpu.h declares `solve`.
  template <typename Problem>
  void run(const Problem& problem) const {
    solve(*this, problem);
  }

  // A GPU holds back what is planned or applied until `finish`. Here it runs at once.
  template <typename Problem>
  void plan(const Problem& problem) const {
    run(problem);
  }

  template <typename Step>
  void apply(const Step& step) const {
    for (int64_t at = 0; at < step.count; ++at) step(at);
  }

  void finish() const {}
};

}  // namespace weightsvc::cpu
