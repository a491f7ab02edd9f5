// Every path through the CUDA kernels, against the CPU's. It takes a few seconds.
#pragma once

#include "accumulate_knn/cpu.h"
#include "check/clusters.h"
#include "check/compare.h"
#include "check/condensation.h"
#include "hgcalml/steps.h"
#include "select_knn/cpu.h"

namespace weightsvc::check {

// HGCalML's steps, planned together as its ops plan them.
template <typename Device, typename Memory>
std::vector<Output> outputs_of_steps() {
  Memory memory;
  const Device device([&](size_t bytes) { return memory.allocate(bytes); });
  int32_t* indices = memory.put(std::vector<int32_t>{0, 2, 1, kPadding, 2, 0});
  int32_t* winners = memory.put(std::vector<int32_t>{1, kPadding, 0});
  int32_t* direction = memory.put(std::vector<int32_t>(6));
  float *gradient = memory.put(std::vector<float>{0, 1, 2}), *weights = memory.put(std::vector<float>(3));
  device.apply(PadWithOwnIndex{6, 2, indices});
  device.apply(ColumnsToVertices{3, 1, 2, indices, winners});
  device.apply(MaskToDirection{6, kBoth, kIsolated, indices, direction});
  device.apply(DistancesToWeights{3, gradient, weights});
  device.apply(GradientOfDistances{3, weights, gradient});
  device.finish();
  return {output_of("winners", memory.get(winners, 3)), output_of("direction", memory.get(direction, 6)),
          output_of("gradient", memory.get(gradient, 3))};
}

template <typename Device, typename Memory, typename T, typename Index>
void compare_with_cpu(Verdict& verdict, const Recipe& recipe) {
  const Inputs<T> in(recipe), few(shrunk(recipe));
  verdict.compare(recipe.name, outputs_of<Device, Memory, Index>(in),
                  outputs_of<cpu::Device, HostMemory, Index>(in));
  verdict.compare(recipe.name, parallel_outputs_of<Device, Memory, Index>(few),
                  parallel_outputs_of<cpu::Device, HostMemory, Index>(few));
  verdict.compare(recipe.name, cluster_outputs_of<Device, Memory>(in),
                  cluster_outputs_of<cpu::Device, HostMemory>(in));
}

template <typename Device, typename Memory>
void self_test(Verdict& verdict) {
  for (const Recipe& recipe : recipes_for_each_path()) {
    compare_with_cpu<Device, Memory, float, int32_t>(verdict, recipe);
    compare_with_cpu<Device, Memory, double, int64_t>(verdict, recipe);
  }
  const Recipe mixed{"mixed types", {300}, 3, 9, 40};
  compare_with_cpu<Device, Memory, float, int64_t>(verdict, mixed);
  compare_with_cpu<Device, Memory, double, int32_t>(verdict, mixed);
  verdict.compare("HGCalML's steps", outputs_of_steps<Device, Memory>(),
                  outputs_of_steps<cpu::Device, HostMemory>());
  verdict.check_refusals<Device, Memory>();
}

}  // namespace weightsvc::check
