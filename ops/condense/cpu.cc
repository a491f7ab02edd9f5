// condense: each centre in turn claims the free points within its reach, which it finds in a kd-tree.
#include "condense/cpu.h"

#include <algorithm>
#include <vector>

#include "runtime/cpu/ranking.h"
#include "runtime/cpu/rounding.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/cpu/tree_builder.h"
#include "runtime/validation.h"

namespace weightsvc::cpu {
namespace {

constexpr double kCyclesPerPoint = 300;

// Distances to boxes and to points are summed in one order, and rounding is monotonic. So a box is never
// farther than a point inside it, and pruning is exact.
template <typename T>
class Claims {
 public:
  Claims(const Condense<T>& problem, const KdTree<T>& tree)
      : problem_(problem), tree_(tree), is_spent_(2 * tree.root.leaves) {}

  void claim_around(int32_t centre) {
    const T reach = problem_.radius * problem_.scale[centre];
    centre_ = problem_.centres[centre] = centre;
    position_ = problem_.coords + centre * tree_.dims;
    max_distsq_ = reach * reach;
    visit(tree_.root);
  }

 private:
  void visit(Subtree subtree) {
    if (is_spent_[subtree.node] || !(distsq_to_box(subtree.node) <= max_distsq_)) return;
    if (subtree.leaves == 1) {
      is_spent_[subtree.node] = claim_in_leaf(subtree.first_leaf) == 0;
      return;
    }
    const Subtree left = left_child(subtree), right = right_child(subtree);
    visit(left);
    visit(right);
    is_spent_[subtree.node] = is_spent_[left.node] && is_spent_[right.node];
  }

  T distsq_to_box(int64_t node) const {
    const T* range = tree_.boxes + node * tree_.dims * 2;
    T distsq = 0;
    for (int64_t axis = 0; axis < tree_.dims; ++axis, range += 2) {
      const T gap = position_[axis] - std::clamp(position_[axis], range[0], range[1]);
      distsq += gap * gap;
    }
    return distsq;
  }

  // Returns how many of the leaf's points stay free.
  int claim_in_leaf(int64_t leaf) {
    T distsq[kLeafSize] = {};
    for (int64_t axis = 0; axis < tree_.dims; ++axis) {
      const T* values = tree_.points + (leaf * tree_.dims + axis) * kLeafSize;
      for (int slot = 0; slot < kLeafSize; ++slot) {
        const T gap = position_[axis] - values[slot];
        distsq[slot] += gap * gap;
      }
    }
    int still_free = 0;
    for (int slot = 0; slot < kLeafSize; ++slot) {
      const Id<T> point = tree_.ids[leaf * kLeafSize + slot];
      if (point == kPadding || problem_.centres[point] != kPadding) continue;
      if (distsq[slot] <= max_distsq_) {
        problem_.centres[point] = centre_;
      } else {
        ++still_free;
      }
    }
    return still_free;
  }

  const Condense<T>& problem_;
  const KdTree<T> tree_;
  // For each node, whether all its points are taken. Without this, wide centres would take quadratic time.
  std::vector<char> is_spent_;

  int32_t centre_ = kPadding;
  const T* position_ = nullptr;
  T max_distsq_ = 0;
};

template <typename T>
void condense_event(const Condense<T>& problem, int64_t event, TreeBuilder<T>& builder, int threads) {
  const int64_t begin = problem.row_splits[event], end = problem.row_splits[event + 1];
  const auto candidates = by_falling_score(begin, end, problem.beta, problem.min_beta);
  if (candidates.empty()) return;
  Claims<T> claims(problem, builder.build(problem.coords, problem.dims, begin, end, threads));
  for (const auto& candidate : candidates) {
    if (problem.centres[candidate.row] == kPadding) claims.claim_around(candidate.row);
  }
}

}  // namespace

template <typename T>
void solve(Device, const Condense<T>& problem) {
  check_row_splits(problem.row_splits, problem.events, problem.points);
  check_finite("coords", problem.coords, problem.points, problem.dims);
  check_finite("beta", problem.beta, problem.points, 1);
  for (int64_t row = 0; row < problem.points; ++row) {
    const T scale = problem.scale[row];
    if (!std::isfinite(scale) || scale < 0) {
      refuse("scale must be finite and at least 0, but scale[", row, "] is ", scale);
    }
  }

  const StandardRounding rounding;
  std::fill_n(problem.centres, problem.points, kPadding);
  const int threads = threads_for(kCyclesPerPoint * problem.points);
  std::vector<TreeBuilder<T>> builders(threads);
  parallel_for(threads, problem.events, 1, [&](int64_t event, int64_t, int worker) {
    condense_event(problem, event, builders[worker], problem.events == 1 ? threads : 1);
  });
}

template void solve(Device, const Condense<float>&);
template void solve(Device, const Condense<double>&);

}  // namespace weightsvc::cpu
