// The CPU kernels. They know no framework.
#pragma once

#include "common/problems.h"

namespace weightsvc::cpu {

// T is float or double, Index is int32_t or int64_t, and no extent may exceed INT32_MAX.
// The caller vouches for shapes. Values are checked here: bad ones throw std::invalid_argument.
// Results do not depend on the number of threads, and any number of calls may run at once.
struct Device {
  // Its scratch space comes from the heap.
  explicit Device(const Allocate& = {}) {}

  template <typename T>
  static void run(const SelectKnn<T>& problem);

  template <typename T>
  static void run(const SelectKnnGrad<T>& problem);

  template <typename T, typename Index>
  static void run(const AccumulateKnn<T, Index>& problem);

  template <typename T, typename Index>
  static void run(const AccumulateKnnGrad<T, Index>& problem);

  template <typename Step>
  static void apply(const Step& step) {
    for (int64_t at = 0; at < step.count; ++at) step(at);
  }
};

}  // namespace weightsvc::cpu
