#include "edge_list/cuda.h"
#include "runtime/cuda/gpu.cuh"

namespace weightsvc::cuda {

template void Device::plan(const ListNeighbours&) const;

}  // namespace weightsvc::cuda
