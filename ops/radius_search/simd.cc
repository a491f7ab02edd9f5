// Finds the points around a whole leaf of queries in one walk of the tree, as select_knn does.
//
// Once a query has all that it may keep, it skips each node whose lowest id is above those. So a radius that
// holds every point costs little more than a small one.
#include "radius_search/cpu.h"
#include "runtime/cpu/distances.h"
#include "runtime/cpu/sorting_network.h"

namespace weightsvc::cpu {
namespace WEIGHTSVC_LEVEL {
namespace {

// kDims is 0 where the number of dimensions is known only at run time.
template <typename T, int kDims>
class LeafSearch {
 public:
  LeafSearch(const KdTree<T>& queries, int32_t leaf, const KdTree<T>& neighbours, RadiusLists<T>& lists)
      : tree_(neighbours),
        lists_(lists),
        queries_(queries.points + leaf * queries.dims * kLeafSize),
        query_ids_(queries.ids + int64_t{leaf} * kLeafSize) {}

  void run() {
    for (int query = 0; query < kLeafSize; ++query) {
      lists_.counts[query] = 0;
      id_limits_[query] = query_ids_[query] == kPadding ? 0 : INT32_MAX;
    }
    visit(tree_.root);
    for (int query = 0; query < kLeafSize; ++query) keep_lowest(query);
  }

 private:
  int64_t dims() const { return kDims ? kDims : tree_.dims; }

  void visit(Subtree subtree) {
    const LeafMask interested = queries_that_reach(subtree.node);
    if (interested == 0) return;
    if (subtree.leaves == 1) return scan_leaf(subtree.first_leaf, interested);
    const Subtree left = left_child(subtree), right = right_child(subtree);
    const bool left_first = tree_.nodes[left.node].lowest_id < tree_.nodes[right.node].lowest_id;
    visit(left_first ? left : right);
    visit(left_first ? right : left);
  }

  LeafMask queries_that_reach(int32_t node) const {
    const Id<T> lowest_id = tree_.nodes[node].lowest_id;
    LeafMask reaching = 0;
    for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
      Vector<T> distsq[kGroup<T>];
      distsq_to_box(queries_ + first, tree_.boxes + node * dims() * 2, dims(), distsq);
      for (int i = 0; i < kGroup<T>; ++i) {
        const int slot = first + i * kLanes<T>;
        reaching |= within(distsq[i], lowest_id < load(id_limits_ + slot)) << slot;
      }
    }
    return reaching;
  }

  void scan_leaf(int32_t leaf, LeafMask interested) {
    const T* points = tree_.points + leaf * dims() * kLeafSize;
    const Id<T>* ids = tree_.ids + int64_t{leaf} * kLeafSize;
    for (; interested != 0; interested &= interested - 1) {
      const int query = lowest_bit(interested);
      const Id<T> limit = id_limits_[query], skipped = lists_.skips_own_index ? query_ids_[query] : kPadding;
      Id<T>* list = lists_.ids + query * lists_.stride;
      int64_t count = lists_.counts[query];
      for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
        Vector<T> distsq[kGroup<T>];
        distsq_to_point(points + first, queries_ + query, dims(), distsq);
        for (int i = 0; i < kGroup<T>; ++i) {
          const Vector<Id<T>> candidates = load(ids + first + i * kLanes<T>);
          const LaneMask kept = within(distsq[i], (candidates < limit) & (candidates != skipped));
          store_selected(list + count, candidates, kept);
          count += count_lanes(kept);
        }
      }
      lists_.counts[query] = count;
      if (count >= lists_.crowded) {
        keep_lowest(query);
        id_limits_[query] = list[lists_.wanted - 1];
      }
    }
  }

  // The lanes that are allowed and lie within the radius.
  LaneMask within(Vector<T> distsq, Vector<Id<T>> is_allowed) const {
    return less_equal(is_allowed ? distsq : broadcast(kNan<T>), broadcast(lists_.max_distsq));
  }

  void keep_lowest(int query) {
    Id<T>* ids = lists_.ids + query * lists_.stride;
    const int64_t count = lists_.counts[query];
    if (count <= kNetworkSize) {
      sort_by_network(ids, static_cast<int>(count));
    } else {
      sort_lowest_ids(ids, count, lists_.wanted);
    }
    lists_.counts[query] = min(count, lists_.wanted);
  }

  const KdTree<T> tree_;
  RadiusLists<T>& lists_;
  const T* const queries_;  // [dims, kLeafSize]
  const Id<T>* const query_ids_;
  // A query still wants the points whose ids are below its limit.
  alignas(kVectorBytes) Id<T> id_limits_[kLeafSize];
};

template <typename T>
void search_leaf(const KdTree<T>& queries, int32_t leaf, const KdTree<T>& neighbours, RadiusLists<T>& lists) {
  with_dims<T>(queries.dims,
               [&](auto dims) { LeafSearch<T, dims.kDims>(queries, leaf, neighbours, lists).run(); });
}

}  // namespace
}  // namespace WEIGHTSVC_LEVEL

template <typename T>
template <Level>
RadiusLoops<T> RadiusLoops<T>::at() {
  return {WEIGHTSVC_LEVEL::search_leaf<T>};
}

template RadiusLoops<float> RadiusLoops<float>::at<Level::WEIGHTSVC_LEVEL>();
template RadiusLoops<double> RadiusLoops<double>::at<Level::WEIGHTSVC_LEVEL>();

}  // namespace weightsvc::cpu
