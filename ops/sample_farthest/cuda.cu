#include "runtime/cuda/gpu.cuh"
#include "sample_farthest/cuda.h"

namespace weightsvc::cuda {

template void Device::plan(const SampleFarthest<float>&) const;
template void Device::plan(const SampleFarthest<double>&) const;

}  // namespace weightsvc::cuda
