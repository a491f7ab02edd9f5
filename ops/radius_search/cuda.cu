#include "radius_search/cuda.h"
#include "runtime/cuda/gpu.cuh"

namespace weightsvc::cuda {

template void Device::plan(const RadiusSearch<float>&) const;
template void Device::plan(const RadiusSearch<double>&) const;

}  // namespace weightsvc::cuda
