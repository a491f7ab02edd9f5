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

struct GpuWarp {
  static constexpr uint32_t kAllLanes = UINT32_MAX;

  template <typename T>
  struct PerLane {
    __device__ T& operator[](int) { return value; }
    T value;
  };

  template <typename Body>
  __device__ __forceinline__ void each(Body body) const {
    __syncwarp();
    body(own_lane);
    __syncwarp();
  }

  template <typename Test>
  __device__ __forceinline__ uint32_t ballot(Test holds_for) const {
    return __ballot_sync(kAllLanes, holds_for(own_lane));
  }

  template <typename Value>
  __device__ __forceinline__ uint32_t lowest(Value value_of) const {
    uint32_t value = value_of(own_lane);
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(kAllLanes, value);
#else
    for (int gap = kLanes / 2; gap > 0; gap /= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, gap));
    return value;
#endif
  }

  int number;
  int own_lane;
};

struct GpuBlock {
  template <typename Body>
  __device__ __forceinline__ void phase(Body body) const {
    body(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  template <typename Body>
  __device__ __forceinline__ void phase_in_warps(Body body) const {
    // The shuffle tells the compiler that all lanes have the same number.
    const int number = __shfl_sync(GpuWarp::kAllLanes, threadIdx.x / kLanes, 0);
    body(GpuWarp{number, static_cast<int>(threadIdx.x % kLanes)});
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
