// All that one op does on a GPU, held back until its memory is allocated. Where the caller's stream is not
// known, one wait for the whole device then makes all of that memory safe to use.
#pragma once

#include <utility>
#include <vector>

#include "runtime/conventions.h"

namespace weightsvc::cuda {

// The first bad value that the checks found: the check's number, and below that the value's position.
using Fault = unsigned long long;
constexpr Fault kNoFault = ~Fault{0};
constexpr int kPositionBits = 56;

struct Schedule {
  Schedule(Allocate allocate, std::optional<Stream> callers_stream)
      : allocate(std::move(allocate)), callers_stream(callers_stream) {}

  Allocate allocate;
  std::optional<Stream> callers_stream;
  Fault* fault = nullptr;  // on the device, if there are checks
  std::vector<std::function<void()>> uploads, launches;
  std::vector<std::function<void(int64_t position)>> refusals;  // one for each check; it throws
};

}  // namespace weightsvc::cuda
