// What the shared library does when it is loaded, and the functions that Python calls through ctypes.
#include <string>

#include "cpu/device.h"
#include "cpu/dispatch.h"
#include "cpu/thread_pool.h"
#include "tensorflow/definitions.h"
#include "tensorflow/kernels.h"

namespace weightsvc::binding {
namespace {

std::string register_everything() {
  const Status status;
  guarded(status.get(), [] {
    register_definitions();
    register_kernels<cpu::Device>("CPU");
  });
  return TF_Message(status.get());
}

// tf.load_op_library calls no entry point: it collects the ops that are registered during dlopen.
const std::string kRegistrationError = register_everything();

}  // namespace
}  // namespace weightsvc::binding

extern "C" {

// Empty if all went well.
const char* weightsvc_registration_error() { return weightsvc::binding::kRegistrationError.c_str(); }

const char* weightsvc_simd_level() { return weightsvc::cpu::simd_level().name; }

bool weightsvc_cap_simd_level(const char* name) { return weightsvc::cpu::cap_simd_level(name); }

void weightsvc_set_thread_limit(int threads) { weightsvc::cpu::set_thread_limit(threads); }

}  // extern "C"
