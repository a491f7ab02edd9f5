// The C interface with the emulated GPU as its card. That tries the path from PyTorch to the CUDA kernels,
// its stream and its allocator included, where there is no GPU.
#include "bindings/c/ops.h"
#include "check/emulator.h"

namespace weightsvc::c {

bool has_cuda() { return true; }

void run_on_card(int, std::string_view name, Call& call) { run_on<check::Emulator>(name, call); }

// These tell of the calling thread.
extern "C" int64_t weightsvc_emulated_fences() { return check::EmulatedGpu::fences; }
extern "C" int64_t weightsvc_emulated_stream_waits() { return check::EmulatedGpu::stream_waits; }
extern "C" int64_t weightsvc_emulated_work_on(Stream stream) { return check::EmulatedGpu::work_on[stream]; }

}  // namespace weightsvc::c
