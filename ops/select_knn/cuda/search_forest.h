// The search of select_knn. A warp takes one query, and visits the nearest child of each node first.
#pragma once

#include "select_knn/cuda/forest.h"
#include "select_knn/cuda/nearest.h"
#include "select_knn/problem.h"

namespace weightsvc::cuda {

// A search, with the two rules that radius_search adds to those of select_knn.
template <typename T>
struct Search : SelectKnn<T> {
  // Every point within max_distsq counts as lying at distance 0.
  bool ranks_by_index = false;
  // No row holds its own index, even among queries.
  bool skips_own_index = false;
};

// What a warp needs to know of one event.
struct SearchedEvent {
  Tree tree;
  int32_t first_query;
  // Such queries are taken in the tree's order, so that the warps of a block read the same leaves.
  bool queries_are_its_points;
};

// One query's walk through its tree.
template <typename T, typename Warp>
struct Walk {
  const Warp warp;
  const Forest<T>& forest;
  const Tree tree;
  const T* point;
  const int32_t skipped_id;
  const T tied_up_to;
  // [levels, kLanes]: the best that each child could give, for the nodes from the root to the present one.
  Candidate<T>* const prospects;

  WEIGHTSVC_KERNEL void search(Nearest<T, Warp>& nearest) const {
    const int levels = tree.levels();
    if (tree.points == 0) return;
    // The leaves are level -1.
    int level = levels - 1;
    int32_t number = 0;
    while (true) {
      if (level < 0) {
        scan_leaf(tree.first_leaf + number, nearest);
      } else {
        measure_children(level, tree.node(level, number));
      }
      int child = -1;
      while (level < 0 || (child = take_nearest_child(level, nearest)) < 0) {
        if (++level == levels) return nearest.merge();
        number >>= kBitsPerLevel;
      }
      --level;
      number = number * kLanes + child;
    }
  }

  WEIGHTSVC_KERNEL void scan_leaf(int64_t leaf, Nearest<T, Warp>& nearest) const {
    typename Warp::template PerLane<Candidate<T>> candidates;
    warp.each([&](int lane) {
      const T* there = forest.points + forest.offset(leaf, 0) + lane;
      const int32_t id = forest.ids[leaf * kLanes + lane];
      const T distsq = sum_of_squares([&](int64_t axis) { return there[axis * kLanes] - point[axis]; });
      candidates[lane] = id < 0 || id == skipped_id ? Candidate<T>::nobody() : Candidate<T>{distsq, id};
    });
    nearest.offer(candidates);
  }

  // Rounding is monotonic, so no point in a child's box comes out nearer than the box.
  WEIGHTSVC_KERNEL void measure_children(int level, int64_t node) const {
    warp.each([&](int lane) {
      const T* lows = forest.lows + forest.offset(node, 0) + lane;
      const T* highs = forest.highs + forest.offset(node, 0) + lane;
      const T distsq = sum_of_squares([&](int64_t axis) {
        return larger(larger(lows[axis * kLanes] - point[axis], point[axis] - highs[axis * kLanes]), T{0});
      });
      prospects[level * kLanes + lane] = {distsq, forest.lowest_ids[node * kLanes + lane]};
    });
  }

  // Returns the most promising child that is still worth a visit and crosses it out, or returns -1.
  WEIGHTSVC_KERNEL int take_nearest_child(int level, const Nearest<T, Warp>& nearest) const {
    Candidate<T>* children = prospects + level * kLanes;
    const int taken = lane_of_lowest(warp, [&](int lane) -> uint32_t {
      const Candidate<T> child = children[lane];
      if (!nearest.wants(child)) return kNoRank;
      if (child.distsq == 0) return child.id;
      return bits_of(static_cast<float>(child.distsq)) | 1u << 31;
    });
    warp.each([&](int lane) {
      if (lane == taken) children[lane] = Candidate<T>::nobody();
    });
    return taken;
  }

  // In the order of the axes, as on the CPU, so that both find the same ties. Distances that count as equal
  // come back as 0.
  template <typename Gap>
  WEIGHTSVC_KERNEL T sum_of_squares(Gap gap_along) const {
    T sum = 0;
    for (int64_t axis = 0; axis < forest.dims; ++axis) {
      const T gap = gap_along(axis);
      sum += gap * gap;
    }
    return sum <= tied_up_to ? 0 : sum;
  }
};

template <typename T>
struct SearchForest {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kLanes;
  // A longer row is filled by several walks, each of which takes the points after those of the last.
  static constexpr int kMostPerWalk = 4096 / sizeof(Candidate<T>);

  Search<T> problem;
  Forest<T> forest;
  const SearchedEvent* events;
  int levels;  // of the highest tree

  // The room for one warp's prospects and nearest points.
  WEIGHTSVC_ANYWHERE int candidates_per_warp() const {
    return (levels + 1) * kLanes + static_cast<int>(smaller(problem.k, int64_t{kMostPerWalk}));
  }

  size_t shared_bytes() const { return kWarps * candidates_per_warp() * sizeof(Candidate<T>); }

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    block.phase_in_warps([&](const auto& warp) {
      const int64_t query = block.index * kWarps + warp.number;
      if (query >= problem.rows().count) return;
      const SearchedEvent event = event_of(query);
      const int32_t row = event.queries_are_its_points
                              ? forest.rows[event.tree.first_slot() + query - event.first_query]
                              : static_cast<int32_t>(query);
      auto* memory = reinterpret_cast<Candidate<T>*>(block.shared) + warp.number * candidates_per_warp();
      fill_row(warp, row, event.tree, memory);
    });
  }

  WEIGHTSVC_KERNEL SearchedEvent event_of(int64_t query) const {
    int32_t first = 0;
    for (auto count = static_cast<int32_t>(problem.events); count > 1; count -= count / 2) {
      if (events[first + count / 2].first_query <= query) first += count / 2;
    }
    return events[first];
  }

  template <typename Warp>
  WEIGHTSVC_KERNEL void fill_row(const Warp& warp, int32_t row, Tree tree, Candidate<T>* memory) const {
    const bool starts_with_itself = !problem.has_queries();
    const Walk<T, Warp> walk{warp,
                             forest,
                             tree,
                             problem.rows().coords + row * problem.dims,
                             starts_with_itself || problem.skips_own_index ? row : kPadding,
                             problem.ranks_by_index ? problem.max_distsq : 0,
                             memory};
    warp.each([&](int lane) {
      if (starts_with_itself && lane == 0) write(row, 0, {0, row});
    });
    bool may_find_more =
        !starts_with_itself || problem.direction == nullptr || has_neighbours(problem.direction[row]);
    Candidate<T> last{-1, 0};
    for (int64_t column = starts_with_itself; column < problem.k; column += kMostPerWalk) {
      const auto count = static_cast<int>(smaller(problem.k - column, int64_t{kMostPerWalk}));
      Nearest<T, Warp> nearest(warp, memory + levels * kLanes, count, last, {problem.max_distsq, INT32_MAX});
      if (may_find_more) walk.search(nearest);
      warp.each([&](int lane) {
        for (int place = lane; place < count; place += kLanes)
          write(row, column + place, place < nearest.size() ? nearest[place] : Candidate<T>{0, kPadding});
      });
      may_find_more = nearest.size() == count;
      if (may_find_more) last = nearest[count - 1];
    }
  }

  WEIGHTSVC_KERNEL void write(int32_t row, int64_t column, Candidate<T> neighbour) const {
    problem.indices[row * problem.k + column] = neighbour.id;
    if (problem.distsq != nullptr) problem.distsq[row * problem.k + column] = neighbour.distsq;
  }
};

}  // namespace weightsvc::cuda
