// The program that both bindings run before they trust a GPU. An illegal access spoils a CUDA context for
// good, so this has a process of its own.
//
//   self_test        lists the cards, a line for each
//   self_test N      tests the card of line N, counted from 0
#include "check/self_test.h"

#include <cstdlib>

#include "check/gpu_memory.h"
#include "runtime/cuda/device.h"

namespace weightsvc::check {
namespace {

constexpr int kFailed = 1;
// The test could not be made. Another time it might.
constexpr int kUndecided = 2;

int list_cards() {
  int driver = 0, count = 0;
  cuda::check(cudaDriverGetVersion(&driver));
  if (driver == 0) return 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice) return 0;
  if (status == cudaErrorInsufficientDriver) {
    std::printf("the driver is for CUDA %d, but the kernels were built with nvcc %d\n", driver / 1000,
                CUDART_VERSION / 1000);
    return kUndecided;
  }
  cuda::check(status);
  for (int number = 0; number < count; ++number) {
    cudaDeviceProp card;
    cuda::check(cudaGetDeviceProperties(&card, number));
    std::printf("%s, sm_%d%d, CUDA %d.%d\n", card.name, card.major, card.minor, driver / 1000,
                driver % 1000 / 10);
  }
  return 0;
}

int test_card(int number) {
  cuda::check(cudaSetDevice(number));
  Verdict verdict;
  self_test<cuda::Device, GpuMemory>(verdict);
  return verdict.report() == 0 ? 0 : kFailed;
}

}  // namespace
}  // namespace weightsvc::check

int main(int count, char** arguments) {
  using namespace weightsvc;
  try {
    return count < 2 ? check::list_cards() : check::test_card(std::atoi(arguments[1]));
  } catch (const cuda::Error& error) {
    std::printf("%s\n", error.what());
    const bool is_taken =
        error.status == cudaErrorMemoryAllocation || error.status == cudaErrorDevicesUnavailable;
    return is_taken ? check::kUndecided : check::kFailed;
  }
}
