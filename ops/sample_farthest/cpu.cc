// sample_farthest: each pick depends on the last, so an event stays on one thread.
#include "sample_farthest/cpu.h"

#include <vector>

#include "runtime/cpu/rounding.h"
#include "runtime/cpu/tree_builder.h"
#include "runtime/validation.h"

namespace weightsvc::cpu {
namespace {

constexpr double kCyclesPerPoint = 300;

// One thread's memory.
template <typename T>
struct Workspace {
  TreeBuilder<T> builder;
  Buffer<T> distsq, pick;
  Buffer<Remote<T>> remotest;
};

template <typename T>
void sample_event(const SampleFarthest<T>& problem, int64_t event, Workspace<T>& memory, int threads) {
  const int64_t begin = problem.row_splits[event], end = problem.row_splits[event + 1];
  const int64_t count = problem.sample_splits[event + 1] - problem.sample_splits[event];
  if (count == 0) return;
  int64_t* picks = problem.picks + problem.sample_splits[event];
  picks[0] = begin + problem.first_picks[event];
  const KdTree<T> tree = memory.builder.build(problem.coords, problem.dims, begin, end, threads);
  const int64_t leaves = tree.root.leaves;
  const Sampling<T> sampling{tree, problem.coords, memory.distsq.reserve(leaves * kLeafSize),
                             memory.remotest.reserve(2 * leaves),
                             memory.pick.reserve(problem.dims * kLeafSize)};
  active<SamplingLoops<T>>().sample(sampling, picks, count);
}

}  // namespace

template <typename T>
void solve(Device, const SampleFarthest<T>& problem) {
  check_finite("coords", problem.coords, problem.points, problem.dims);
  const StandardRounding rounding;
  const int threads = threads_for(kCyclesPerPoint * problem.points);
  std::vector<Workspace<T>> workspaces(threads);
  parallel_for(threads, problem.events, 1, [&](int64_t event, int64_t, int worker) {
    sample_event(problem, event, workspaces[worker], problem.events == 1 ? threads : 1);
  });
}

template void solve(Device, const SampleFarthest<float>&);
template void solve(Device, const SampleFarthest<double>&);

}  // namespace weightsvc::cpu
