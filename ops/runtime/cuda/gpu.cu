// Apart from the ops, because the sort takes long to compile.
#include <cub/device/device_radix_sort.cuh>

#include "runtime/cuda/gpu.cuh"

namespace weightsvc::cuda {
namespace {

// Without `space`, it only sets `bytes`.
void radix_sort(const Pairs& pairs, int first_bit, int end_bit, void* space, size_t& bytes,
                cudaStream_t stream) {
  cub::DoubleBuffer<uint64_t> keys(pairs.keys, pairs.spare_keys);
  cub::DoubleBuffer<int32_t> values(pairs.values, pairs.spare_values);
  check(cub::DeviceRadixSort::SortPairs(space, bytes, keys, values, pairs.count, first_bit, end_bit, stream));
  // Where the result ends up depends on the number of passes, but later kernels were planned already.
  const auto move = [&](auto* to, const auto* from) {
    if (space == nullptr || from == to) return;
    check(cudaMemcpyAsync(to, from, pairs.count * sizeof *to, cudaMemcpyDeviceToDevice, stream));
  };
  move(pairs.spare_keys, keys.Current());
  move(pairs.spare_values, values.Current());
}

}  // namespace

size_t Gpu::sort_bytes(const Pairs& pairs, int first_bit, int end_bit) const {
  size_t bytes = 0;
  radix_sort(pairs, first_bit, end_bit, nullptr, bytes, stream);
  return bytes;
}

void Gpu::sort(const Pairs& pairs, int first_bit, int end_bit, void* space, size_t bytes) const {
  radix_sort(pairs, first_bit, end_bit, space, bytes, stream);
}

void make_current(int card) { check(cudaSetDevice(card)); }

template void Device::finish() const;

}  // namespace weightsvc::cuda
