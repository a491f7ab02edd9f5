// sample_farthest. A block takes one event, and passes over all of its points for each pick.
#pragma once

#include <type_traits>
#include <vector>

#include "runtime/cuda/checks.h"
#include "sample_farthest/problem.h"

namespace weightsvc::cuda {

// Returns the farthest of the lanes' candidates, and of equally far ones that of the lowest index.
template <typename T, typename Warp, typename Candidates>
WEIGHTSVC_KERNEL Remote<T> remotest_in(const Warp& warp, Candidates& candidates) {
  // A warp compares 32 bits at a time. The bits of a distance rise with it, and the highest word lies last.
  constexpr int kWords = sizeof(T) / sizeof(uint32_t);
  uint32_t highest[kWords];
  typename Warp::template PerLane<bool> has_lost{};
  WEIGHTSVC_UNROLL
  for (int word = kWords - 1; word >= 0; --word) {
    const auto word_of = [&](int lane) {
      uint32_t words[kWords];
      memcpy(words, &candidates[lane].distsq, sizeof words);
      return words[word];
    };
    highest[word] = ~warp.lowest([&](int lane) { return has_lost[lane] ? UINT32_MAX : ~word_of(lane); });
    warp.each([&](int lane) { has_lost[lane] |= word_of(lane) != highest[word]; });
  }
  Remote<T> remotest;
  memcpy(&remotest.distsq, highest, sizeof highest);
  remotest.id = warp.lowest([&](int lane) { return has_lost[lane] ? INT32_MAX : candidates[lane].id; });
  return remotest;
}

template <typename T>
struct SampleEvent {
  static constexpr int kThreads = kLanes * kLanes;
  // Each warp's candidate for the next pick. Turns alternate between two rows, so that one barrier will do.
  static constexpr size_t kSharedBytes = 2 * kLanes * sizeof(Remote<T>);

  SampleFarthest<T> problem;  // with all of its arrays on the device
  const T* by_axis;           // [dims, points]: the coordinates
  T* distsq;                  // [points]: from each point to its nearest pick

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const int64_t event = block.index, begin = problem.row_splits[event], end = problem.row_splits[event + 1];
    const int64_t count = problem.sample_splits[event + 1] - problem.sample_splits[event];
    int64_t* picks = problem.picks + problem.sample_splits[event];
    Remote<T>* of_warps = reinterpret_cast<Remote<T>*>(block.shared);
    for (int64_t turn = 0; turn < count; ++turn) {
      Remote<T>* earlier = of_warps + turn % 2 * kLanes;
      Remote<T>* next = of_warps + (turn + 1) % 2 * kLanes;
      block.phase_in_warps([&](const auto& warp) {
        const int64_t pick =
            turn == 0 ? begin + problem.first_picks[event] : remotest_in<T>(warp, earlier).id;
        typename std::decay_t<decltype(warp)>::template PerLane<Remote<T>> of_lanes;
        warp.each([&](int lane) {
          of_lanes[lane] = update(begin + warp.number * kLanes + lane, end, pick, turn == 0);
        });
        const Remote<T> remotest = remotest_in<T>(warp, of_lanes);
        warp.each([&](int lane) {
          if (lane == 0) next[warp.number] = remotest;
          if (lane == 0 && warp.number == 0) picks[turn] = pick;
        });
      });
    }
  }

  // Brings one thread's share of the distances up to date, and returns its candidate for the next pick.
  WEIGHTSVC_KERNEL Remote<T> update(int64_t first, int64_t end, int64_t pick, bool is_first) const {
    // So many points are measured together, so that their reads overlap.
    constexpr int kTogether = 4;
    Remote<T> remotest{0, INT32_MAX};
    for (; first < end; first += kTogether * kThreads) {
      T sums[kTogether] = {}, before[kTogether];
      const auto for_each_point = [&](auto body) {
        WEIGHTSVC_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          if (first + i * kThreads < end) body(i, first + i * kThreads);
        }
      };
      for_each_point([&](int i, int64_t row) { before[i] = is_first ? kInfinity<T> : distsq[row]; });
      for (int64_t axis = 0; axis < problem.dims; ++axis) {
        const T* positions = by_axis + axis * problem.points;
        const T picked = positions[pick];
        for_each_point(
            [&](int i, int64_t row) { sums[i] += (picked - positions[row]) * (picked - positions[row]); });
      }
      for_each_point([&](int i, int64_t row) {
        if (is_first || sums[i] < before[i]) distsq[row] = sums[i];
        const T nearest = smaller(sums[i], before[i]);
        if (nearest > remotest.distsq || remotest.id == INT32_MAX)
          remotest = {nearest, static_cast<int32_t>(row)};
      });
    }
    return remotest;
  }
};

template <typename T>
struct Transpose {
  SampleFarthest<T> problem;
  T* by_axis;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    by_axis[at] = problem.coords[at % problem.points * problem.dims + at / problem.points];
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
  T* by_axis = machine.template allocate<T>(problem.dims * problem.points);
  machine.for_each(problem.dims * problem.points, Transpose<T>{problem, by_axis});
  machine.for_each_block(problem.events, SampleEvent<T>::kSharedBytes,
                         SampleEvent<T>{problem, by_axis, machine.template allocate<T>(problem.points)});
}

}  // namespace weightsvc::cuda
