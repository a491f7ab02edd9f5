// The ops with the emulated GPU as their "CPU" device. That tries the path from TensorFlow to the CUDA
// kernels, its allocator included, where there is no GPU.
#include "bindings/tensorflow/ops.h"
#include "check/emulator.h"

namespace weightsvc::binding {

const bool kRegistered = (AllOps::define_ops(), AllOps::register_kernels<check::Emulator>("CPU"), true);

// Of the calling thread, on which TensorFlow runs eager ops.
extern "C" int64_t weightsvc_emulated_waits() {
  return check::EmulatedGpu::fences + check::EmulatedGpu::stream_waits;
}

}  // namespace weightsvc::binding
