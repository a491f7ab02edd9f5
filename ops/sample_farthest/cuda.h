// sample_farthest. A block takes one event, and passes over all of its points for each pick.
#pragma once

#include <vector>

#include "runtime/cuda/checks.h"
#include "sample_farthest/problem.h"

namespace weightsvc::cuda {

template <typename T>
struct SampleEvent {
  static constexpr int kThreads = 512;
  // The threads' candidates are compared in groups, and then the groups' winners.
  static constexpr int kGroups = 32;
  static constexpr size_t kSharedBytes = (kThreads + kGroups) * sizeof(Remote<T>);

  SampleFarthest<T> problem;  // with all of its arrays on the device
  T* distsq;                  // [points]: from each point to its nearest pick

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const int64_t event = block.index;
    const int64_t count = problem.sample_splits[event + 1] - problem.sample_splits[event];
    int64_t* picks = problem.picks + problem.sample_splits[event];
    Remote<T>* of_threads = reinterpret_cast<Remote<T>*>(block.shared);
    Remote<T>* of_groups = of_threads + kThreads;
    for (int64_t turn = 0; turn < count; ++turn) {
      block.phase([&](int thread) {
        const int64_t pick = turn == 0 ? problem.row_splits[event] + problem.first_picks[event]
                                       : remotest_of(of_groups, kGroups, 1).id;
        if (thread == 0) picks[turn] = pick;
        of_threads[thread] = update(event, thread, pick, turn == 0);
      });
      block.phase([&](int thread) {
        if (thread < kGroups)
          of_groups[thread] = remotest_of(of_threads + thread, kThreads / kGroups, kGroups);
      });
    }
  }

  // Brings one thread's share of the distances up to date, and returns its candidate for the next pick.
  WEIGHTSVC_KERNEL Remote<T> update(int64_t event, int thread, int64_t pick, bool is_first) const {
    const int64_t dims = problem.dims, end = problem.row_splits[event + 1];
    Remote<T> remotest{-1, kPadding};
    for (int64_t row = problem.row_splits[event] + thread; row < end; row += kThreads) {
      T sum = 0;
      for (int64_t axis = 0; axis < dims; ++axis) {
        const T gap = problem.coords[pick * dims + axis] - problem.coords[row * dims + axis];
        sum += gap * gap;
      }
      const T nearest = is_first ? sum : smaller(sum, distsq[row]);
      distsq[row] = nearest;
      if (nearest > remotest.distsq) remotest = {nearest, static_cast<int32_t>(row)};
    }
    return remotest;
  }

  static WEIGHTSVC_KERNEL Remote<T> remotest_of(const Remote<T>* candidates, int count, int stride) {
    Remote<T> best = candidates[0];
    for (int i = 1; i < count; ++i) {
      const Remote<T> other = candidates[i * stride];
      if (other.distsq > best.distsq || (other.distsq == best.distsq && other.id < best.id)) best = other;
    }
    return best;
  }
};

template <typename Machine, typename T>
void solve(Machine& machine, SampleFarthest<T> problem) {
  check_finite(machine, "coords", problem.coords, problem.points, problem.dims);
  const auto on_device = [&](const int64_t* values, int64_t count) {
    return machine.upload(std::vector<int64_t>(values, values + count));
  };
  problem.row_splits = on_device(problem.row_splits, problem.events + 1);
  problem.sample_splits = on_device(problem.sample_splits, problem.events + 1);
  problem.first_picks = on_device(problem.first_picks, problem.events);
  machine.for_each_block(problem.events, SampleEvent<T>::kSharedBytes,
                         SampleEvent<T>{problem, machine.template allocate<T>(problem.points)});
}

}  // namespace weightsvc::cuda
