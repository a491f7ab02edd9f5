// Builds all trees at once: it sorts their points, copies them into leaves, and bounds them from the bottom.
#pragma once

#include <algorithm>
#include <vector>

#include "select_knn/cuda/forest.h"
#include "select_knn/cuda/sort_points.h"

namespace weightsvc::cuda {

// Where each event's tree lies in the forest's arrays.
struct ForestLayout {
  ForestLayout(const int64_t* row_splits, int64_t events) {
    for (int64_t event = 0; event < events; ++event) {
      const Tree tree{static_cast<int32_t>(row_splits[event]),
                      static_cast<int32_t>(row_splits[event + 1] - row_splits[event]), leaves, nodes};
      trees.push_back(tree);
      if (tree.points == 0) continue;
      for (int32_t number = 0; number < tree.nodes_on(0); ++number) branches.push_back({tree, number});
      leaves += tree.leaves();
      nodes = tree.node(tree.levels(), 0);
      most_levels = std::max(most_levels, tree.levels());
      most_branches = std::max(most_branches, tree.nodes_on(0));
    }
  }

  std::vector<Tree> trees;
  std::vector<Branch> branches;
  int32_t leaves = 0, nodes = 0;
  // In any one tree.
  int32_t most_levels = 0, most_branches = 0;
};

// The two kernels here have a block for each axis of each branch.
template <typename T>
struct FillLeaves {
  static constexpr int kThreads = 256;

  SelectKnn<T> problem;
  Forest<T> forest;
  const Branch* branches;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const Branch branch = branches[block.index / forest.dims];
    const int64_t axis = block.index % forest.dims;
    block.phase([&](int thread) {
      for (int place = thread; place < branch.slots(); place += kThreads) {
        const int64_t slot = branch.first_slot() + place;
        const int32_t row = forest.rows[slot];
        forest.points[forest.offset(slot / kLanes, axis) + slot % kLanes] =
            row < 0 ? 0 : problem.coords[row * forest.dims + axis];
        if (axis == 0) forest.ids[slot] = can_be_found(row) ? row : kPadding;
      }
    });
  }

  WEIGHTSVC_KERNEL bool can_be_found(int32_t row) const {
    return row >= 0 && (problem.direction == nullptr || is_neighbour(problem.direction[row]));
  }
};

// Bounds each child of the nodes on one level. A node is left to the block of its first branch.
template <typename T>
struct BoundChildren {
  static constexpr int kThreads = kLanes;

  // With no neighbour in it, it is inside out, and so infinitely far from everything.
  struct Extent {
    T low = kInfinity<T>, high = -kInfinity<T>;
    int32_t lowest_id = INT32_MAX;

    WEIGHTSVC_KERNEL void cover(Extent other) {
      *this = {smaller(low, other.low), larger(high, other.high), smaller(lowest_id, other.lowest_id)};
    }
  };

  Forest<T> forest;
  const Branch* branches;
  int level;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const Branch branch = branches[block.index / forest.dims];
    const Tree& tree = branch.tree;
    const int32_t branches_per_node = 1 << kBitsPerLevel * level;
    if (level >= tree.levels() || branch.number % branches_per_node != 0) return;
    const int32_t number = branch.number / branches_per_node;
    const int64_t node = tree.node(level, number), axis = block.index % forest.dims;
    block.phase([&](int lane) {
      const int32_t child = number * kLanes + lane;
      Extent extent;
      if (level == 0 && child < tree.leaves()) extent = of_leaf(tree.first_leaf + child, axis);
      if (level > 0 && child < tree.nodes_on(level - 1)) extent = of_node(tree.node(level - 1, child), axis);
      forest.lows[forest.offset(node, axis) + lane] = extent.low;
      forest.highs[forest.offset(node, axis) + lane] = extent.high;
      if (axis == 0) forest.lowest_ids[node * kLanes + lane] = extent.lowest_id;
    });
  }

  WEIGHTSVC_KERNEL Extent of_leaf(int64_t leaf, int64_t axis) const {
    Extent extent;
    for (int lane = 0; lane < kLanes; ++lane) {
      const T position = forest.points[forest.offset(leaf, axis) + lane];
      const int32_t id = forest.ids[leaf * kLanes + lane];
      if (id >= 0) extent.cover({position, position, id});
    }
    return extent;
  }

  WEIGHTSVC_KERNEL Extent of_node(int64_t node, int64_t axis) const {
    Extent extent;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t at = forest.offset(node, axis) + lane;
      extent.cover({forest.lows[at], forest.highs[at], forest.lowest_ids[node * kLanes + lane]});
    }
    return extent;
  }
};

template <typename Machine, typename T>
Forest<T> build_forest(Machine& machine, const SelectKnn<T>& problem, const ForestLayout& layout) {
  const int64_t dims = problem.dims, branch_count = layout.branches.size();
  const int64_t slots = int64_t{layout.leaves} * kLanes, children = int64_t{layout.nodes} * kLanes;
  const Branch* branches = machine.upload(layout.branches);
  const Coordinates<T> coords{problem.coords, dims};
  const Forest<T> forest{dims,
                         sort_points(machine, coords, branches, branch_count, layout.most_branches, slots),
                         machine.template allocate<int32_t>(slots),
                         machine.template allocate<T>(slots * dims),
                         machine.template allocate<T>(children * dims),
                         machine.template allocate<T>(children * dims),
                         machine.template allocate<int32_t>(children)};
  machine.for_each_block(branch_count * dims, 0, FillLeaves<T>{problem, forest, branches});
  for (int level = 0; level < layout.most_levels; ++level)
    machine.for_each_block(branch_count * dims, 0, BoundChildren<T>{forest, branches, level});
  return forest;
}

}  // namespace weightsvc::cuda
