#include "bindings/c/ops.h"
#include "runtime/cuda/device.h"

namespace weightsvc::c {

#ifdef WEIGHTSVC_HAS_CUDA

bool has_cuda() { return true; }

void run_on_card(int card, std::string_view name, Call& call) {
  cuda::make_current(card);
  run_on<cuda::Device>(name, call);
}

#else

bool has_cuda() { return false; }

void run_on_card(int, std::string_view, Call&) {
  refuse("device must be the CPU, since the kernels were built without CUDA");
}

#endif

}  // namespace weightsvc::c
