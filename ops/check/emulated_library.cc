// The ops with the emulated GPU as their "CPU" device. That tries the path from TensorFlow to the CUDA
// kernels, its allocator included, where there is no GPU.
#include "check/emulator.h"
#include "tensorflow/definitions.h"
#include "tensorflow/kernels.h"

namespace weightsvc::binding {

const bool kRegistered = (register_definitions(), register_kernels<check::Emulator>("CPU"), true);

}  // namespace weightsvc::binding
