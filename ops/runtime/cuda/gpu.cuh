// The Hardware (see machine.h) that is a real GPU.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "runtime/cuda/machine.h"
#include "runtime/cuda/status.h"

namespace weightsvc::cuda {

// It spares each thread a copy of the kernel's arguments, but needs sm_70.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define WEIGHTSVC_SHARED_ARGUMENT const __grid_constant__
#else
#define WEIGHTSVC_SHARED_ARGUMENT const
#endif

struct GpuBlock {
  template <typename T>
  struct PerThread {
    __device__ T& operator[](int) { return value; }
    T value;
  };

  template <typename Body>
  __device__ __forceinline__ void phase(Body body) const {
    body(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  int64_t index;
  char* shared;
};

template <typename Kernel>
__global__ void run_threads(int64_t count, WEIGHTSVC_SHARED_ARGUMENT Kernel kernel) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) kernel(i);
}

template <int kThreads, typename Kernel>
__global__ void __launch_bounds__(kThreads)
    run_blocks(int64_t count, WEIGHTSVC_SHARED_ARGUMENT Kernel kernel) {
  extern __shared__ __align__(16) char shared[];
  for (int64_t index = blockIdx.x; index < count; index += gridDim.x) kernel(GpuBlock{index, shared});
}

// Everything goes to one stream, and so runs in turn.
struct Gpu {
  explicit Gpu(Stream stream) : stream(static_cast<cudaStream_t>(stream)) {}

  void fence() const { check(cudaDeviceSynchronize()); }

  // CUDA has taken its copy of pageable memory when this returns, so the caller may free `from`.
  void copy_in(void* to, const void* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream));
  }

  void copy_out(void* to, const void* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
  }

  template <typename Kernel>
  void for_each(int64_t count, const Kernel& kernel) const {
    constexpr int kThreads = 256;
    if (count == 0) return;
    run_threads<<<grid_of(divide_up(count, kThreads)), kThreads, 0, stream>>>(count, kernel);
    check(cudaGetLastError());
  }

  template <int kThreads, typename Kernel>
  void for_each_block(int64_t count, size_t shared_bytes, const Kernel& kernel) const {
    if (count == 0) return;
    run_blocks<kThreads><<<grid_of(count), kThreads, shared_bytes, stream>>>(count, kernel);
    check(cudaGetLastError());
  }

  size_t sort_bytes(const Pairs& pairs, int first_bit, int end_bit) const;
  void sort(const Pairs& pairs, int first_bit, int end_bit, void* space, size_t bytes) const;

  cudaStream_t stream;

 private:
  static unsigned grid_of(int64_t blocks) { return std::min<int64_t>(blocks, INT32_MAX); }
};

}  // namespace weightsvc::cuda
