#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "runtime/conventions.h"
#include "runtime/cpu/buffer.h"
#include "runtime/cpu/kd_tree.h"
#include "runtime/cpu/thread_pool.h"

namespace weightsvc::cpu {

// Builds trees, one after the other, in the same memory.
template <typename T>
class TreeBuilder {
 public:
  // The tree of those rows of `coords` in [begin, end) that `admits` passes. It may be empty.
  template <typename Admits>
  KdTree<T> build(const T* coords, int64_t dims, int64_t begin, int64_t end, Admits admits, int threads) {
    const KdTree<T> tree = fill_leaves(coords, dims, begin, end, admits);
    if (tree.size == 0) return tree;
    if (threads > 1) threads = std::min(threads, threads_for(kCyclesToBuildPerPoint * tree.size));
    build_nodes(tree, threads);
    return tree;
  }

  // The tree of all rows in [begin, end).
  KdTree<T> build(const T* coords, int64_t dims, int64_t begin, int64_t end, int threads) {
    return build(coords, dims, begin, end, [](int64_t) { return true; }, threads);
  }

  // Puts those rows into leaves in their own order, and builds no nodes above them.
  template <typename Admits>
  KdTree<T> fill_leaves(const T* coords, int64_t dims, int64_t begin, int64_t end, Admits admits) {
    KdTree<T> tree = allocate(end - begin, dims);
    for (int64_t row = begin; row < end; ++row) {
      if (admits(row)) append(tree, row, coords + row * dims);
    }
    tree.root = {0, 0, static_cast<int32_t>(leaves_for(tree.size))};
    blank_unused_slots(tree);
    return tree;
  }

 private:
  static constexpr double kCyclesToBuildPerPoint = 50;

  static int64_t leaves_for(int64_t size) { return (size + kLeafSize - 1) / kLeafSize; }

  KdTree<T> allocate(int64_t max_size, int64_t dims) {
    const int64_t leaves = leaves_for(max_size);
    KdTree<T> tree{};
    tree.dims = dims;
    tree.points = points_.reserve(leaves * dims * kLeafSize);
    tree.ids = ids_.reserve(leaves * kLeafSize);
    tree.nodes = nodes_.reserve(2 * leaves);
    tree.boxes = boxes_.reserve(2 * leaves * dims * 2);
    tree.scratch = scratch_.reserve(leaves * 2 * kLeafSize);
    tree.masks = masks_.reserve(leaves);
    return tree;
  }

  static T& coordinate(const KdTree<T>& tree, int64_t slot, int64_t axis) {
    return tree.points[(slot / kLeafSize * tree.dims + axis) * kLeafSize + slot % kLeafSize];
  }

  static void append(KdTree<T>& tree, int64_t row, const T* point) {
    const int64_t slot = tree.size++;
    tree.ids[slot] = static_cast<Id<T>>(row);
    T* first = &coordinate(tree, slot, 0);
    for (int64_t axis = 0; axis < tree.dims; ++axis) first[axis * kLeafSize] = point[axis];
  }

  static void blank_unused_slots(const KdTree<T>& tree) {
    for (int64_t slot = tree.size; slot % kLeafSize != 0; ++slot) {
      tree.ids[slot] = kPadding;
      for (int64_t axis = 0; axis < tree.dims; ++axis) {
        coordinate(tree, slot, axis) = std::numeric_limits<T>::quiet_NaN();
      }
    }
  }

  // The top is built level by level, until there is a subtree for each thread.
  static void build_nodes(const KdTree<T>& tree, int threads) {
    const auto loops = active<TreeLoops<T>>();
    std::vector<Subtree> level{tree.root};
    while (!level.empty() && level.size() < static_cast<size_t>(threads)) {
      parallel_for(threads, level.size(), 1,
                   [&](int64_t i, int64_t, int) { loops.build_node(tree, level[i]); });
      std::vector<Subtree> children;
      for (const Subtree& parent : level) {
        if (parent.leaves > 1) children.insert(children.end(), {left_child(parent), right_child(parent)});
      }
      level.swap(children);
    }
    parallel_for(threads, level.size(), 1,
                 [&](int64_t i, int64_t, int) { build_subtree(loops, tree, level[i]); });
  }

  static void build_subtree(const TreeLoops<T>& loops, const KdTree<T>& tree, Subtree subtree) {
    loops.build_node(tree, subtree);
    if (subtree.leaves == 1) return;
    build_subtree(loops, tree, left_child(subtree));
    build_subtree(loops, tree, right_child(subtree));
  }

  Buffer<T> points_, boxes_, scratch_;
  Buffer<Id<T>> ids_;
  Buffer<Node<T>> nodes_;
  Buffer<LeafMask> masks_;
};

}  // namespace weightsvc::cpu
