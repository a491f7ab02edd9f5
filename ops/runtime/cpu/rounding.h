#pragma once

#include <cfenv>

namespace weightsvc::cpu {

// While this lives, the thread and the pool's helpers round as IEEE 754 says, and as a GPU does. TensorFlow
// flushes denormal numbers to zero and PyTorch does not, so they would otherwise see different ties.
class StandardRounding {
 public:
  StandardRounding() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }

  StandardRounding(const StandardRounding&) = delete;
  ~StandardRounding() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace weightsvc::cpu
