// Compiled once for each SIMD level, with that level's flags and its name in WEIGHTSVC_LEVEL.
#include "cpu/kernels.h"

#include "cpu/simd/accumulate.h"
#include "cpu/simd/build_tree.h"
#include "cpu/simd/search_leaf.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

template <typename T>
constexpr Kernels<T> kKernelsOf = {build_node<T>, search_leaf<T>, accumulate_rows<T>, backpropagate_edges<T>};

const KernelTable kKernels = {kKernelsOf<float>, kKernelsOf<double>};

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
