#include "common/hgcalml_steps.h"
#include "cuda/accumulate_knn.h"
#include "cuda/device.h"
#include "cuda/gpu.cuh"
#include "cuda/select_knn.h"

namespace weightsvc::cuda {

template <typename Problem>
void Device::run(const Problem& problem) const {
  Gpu gpu(allocate_);
  solve(gpu, problem);
  gpu.fence();
}

template <typename Step>
void Device::apply(const Step& step) const {
  const Gpu gpu(allocate_);
  gpu.for_each(step.count, step);
  gpu.fence();
}

template void Device::run(const SelectKnn<float>&) const;
template void Device::run(const SelectKnn<double>&) const;
template void Device::run(const SelectKnnGrad<float>&) const;
template void Device::run(const SelectKnnGrad<double>&) const;
template void Device::run(const AccumulateKnn<float, int32_t>&) const;
template void Device::run(const AccumulateKnn<float, int64_t>&) const;
template void Device::run(const AccumulateKnn<double, int32_t>&) const;
template void Device::run(const AccumulateKnn<double, int64_t>&) const;
template void Device::run(const AccumulateKnnGrad<float, int32_t>&) const;
template void Device::run(const AccumulateKnnGrad<float, int64_t>&) const;
template void Device::run(const AccumulateKnnGrad<double, int32_t>&) const;
template void Device::run(const AccumulateKnnGrad<double, int64_t>&) const;
template void Device::apply(const MaskToDirection&) const;
template void Device::apply(const PadWithOwnIndex&) const;
template void Device::apply(const ColumnsToVertices&) const;

}  // namespace weightsvc::cuda
