// The spatial index: a tree for each event, all in the same arrays.
//
// An event's points are sorted as in a kd-tree, and cut into leaves of kLanes. A node of level 0 has up to
// kLanes leaves as its children, a node of level 1 as many nodes of level 0, and so on. So a warp tests all
// points of a leaf, or all children of a node, in one step.
#pragma once

#include "runtime/cuda/kernel.h"

namespace weightsvc::cuda {

constexpr int kBitsPerLevel = 5;
static_assert(1 << kBitsPerLevel == kLanes);

struct Tree {
  int32_t first_row;
  int32_t points;
  int32_t first_leaf;
  int32_t first_node;  // its nodes follow level by level, from level 0

  WEIGHTSVC_ANYWHERE int32_t leaves() const { return points == 0 ? 0 : ((points - 1) >> kBitsPerLevel) + 1; }

  // A tree of one leaf has no nodes.
  WEIGHTSVC_ANYWHERE int levels() const {
    return points == 0 ? 0 : (bit_width(leaves() - 1) + kBitsPerLevel - 1) / kBitsPerLevel;
  }

  WEIGHTSVC_ANYWHERE int32_t nodes_on(int level) const {
    return ((leaves() - 1) >> kBitsPerLevel * (level + 1)) + 1;
  }

  // Where a level's node of this number lies in the forest.
  WEIGHTSVC_ANYWHERE int32_t node(int level, int32_t number) const {
    for (int below = 0; below < level; ++below) number += nodes_on(below);
    return first_node + number;
  }

  WEIGHTSVC_ANYWHERE int64_t first_slot() const { return int64_t{first_leaf} * kLanes; }
};

// A slot is one place of a leaf. The lanes come last in every array, so that a warp's reads are coalesced.
template <typename T>
struct Forest {
  int64_t dims;
  int32_t* rows;        // [leaves, kLanes]; a tree's last slots may hold padding
  int32_t* ids;         // the same, with padding also for points that are nobody's neighbour
  T* points;            // [leaves, dims, kLanes]
  T* lows;              // [nodes, dims, kLanes]: the lowest coordinates of the neighbours below each child
  T* highs;             // and the highest
  int32_t* lowest_ids;  // [nodes, kLanes]: lets a search skip points that could only lose a tie

  // Where a leaf or a node has one axis in `points`, `lows` or `highs`.
  WEIGHTSVC_KERNEL int64_t offset(int64_t leaf_or_node, int64_t axis) const {
    return (leaf_or_node * dims + axis) * kLanes;
  }
};

}  // namespace weightsvc::cuda
