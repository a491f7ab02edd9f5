// Finds the neighbours of a whole leaf of queries in one walk of the tree.
//
// At a node the vector lanes are the queries, each tested against the node's box with its own bound.
// At a leaf the lanes are the leaf's points, scanned for each query that got that far.
#include "runtime/cpu/distances.h"
#include "select_knn/all_pairs.h"
#include "select_knn/candidates.h"
#include "select_knn/cpu.h"
#include "select_knn/rows.h"

namespace weightsvc::cpu {
namespace WEIGHTSVC_LEVEL {
namespace {

// kDims is 0 where the number of dimensions is known only at run time.
template <typename T, int kDims>
class LeafSearch {
 public:
  LeafSearch(const SelectKnn<T>& problem, const KdTree<T>& queries, int32_t leaf, const KdTree<T>& neighbours,
             const SearchSpace<T>& space)
      : problem_(problem),
        tree_(neighbours),
        space_(space),
        queries_(queries.points + leaf * queries.dims * kLeafSize),
        query_ids_(queries.ids + int64_t{leaf} * kLeafSize),
        query_count_(min<int64_t>(kLeafSize, queries.size - int64_t{leaf} * kLeafSize)),
        guide_(find_guide(queries, leaf)) {}

  // The queries for which the guess was too small are searched again without it.
  LeafReport<T> run(T guess) {
    const LeafMask all = ~LeafMask{0} >> (kLeafSize - query_count_);
    search(all, min(guess, problem_.max_distsq));
    if (guess < problem_.max_distsq) {
      LeafMask short_of_some = 0;
      for (int query = 0; query < query_count_; ++query)
        short_of_some |= LeafMask{counts_[query] < space_.wanted} << query;
      if (short_of_some != 0) search(short_of_some, problem_.max_distsq);
    }
    T farthest = 0;
    for (int query = 0; query < min<int64_t>(kRowsAhead, query_count_); ++query)
      prefetch_row(problem_, query_ids_[query]);
    for (int query = 0; query < query_count_; ++query) {
      if (query + kRowsAhead < query_count_) prefetch_row(problem_, query_ids_[query + kRowsAhead]);
      const Candidates<T> nearest = sorted_nearest(query);
      farthest =
          max(farthest, nearest.count < space_.wanted ? kInfinity<T> : nearest.distsq[nearest.count - 1]);
      write_row(problem_, query_ids_[query], nearest);
    }
    return {farthest * kMargin, scans_};
  }

 private:
  static constexpr int kRowsAhead = 2;
  // Between a guess that often fails and one that prunes little.
  static constexpr T kMargin = 1.1;

  // The queries' box, whose centre decides which child of a node is visited first.
  static const T* find_guide(const KdTree<T>& queries, int32_t leaf) {
    Subtree subtree = queries.root;
    while (subtree.leaves > 1) {
      subtree = leaf < right_child(subtree).first_leaf ? left_child(subtree) : right_child(subtree);
    }
    return queries.boxes + subtree.node * queries.dims * 2;
  }

  int64_t dims() const { return kDims ? kDims : tree_.dims; }

  Candidates<T> list_of(int query) const {
    return {space_.distsq + query * space_.stride, space_.ids + query * space_.stride, counts_[query]};
  }

  // Collects the candidates of some queries afresh. NaN keeps the others out.
  void search(LeafMask queries, T bound) {
    for (int query = 0; query < kLeafSize; ++query) {
      bounds_[query] = queries >> query & 1 ? bound : kNan<T>;
      counts_[query] = queries >> query & 1 ? 0 : counts_[query];
      last_tie_ids_[query] = INT32_MAX;
    }
    visit(tree_.root);
  }

  void visit(Subtree subtree) {
    const LeafMask interested = queries_that_reach(subtree.node);
    if (interested == 0) return;
    if (subtree.leaves == 1) return scan_leaf(subtree.first_leaf, interested);
    const Node<T>& node = tree_.nodes[subtree.node];
    const T* range = guide_ + 2 * int64_t{node.axis};
    const bool left_first = range[0] / 2 + range[1] / 2 <= node.split;
    visit(left_first ? left_child(subtree) : right_child(subtree));
    visit(left_first ? right_child(subtree) : left_child(subtree));
  }

  LeafMask queries_that_reach(int32_t node) const {
    const T* box = tree_.boxes + node * dims() * 2;
    LeafMask inside = 0, touching = 0;
    for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
      Vector<T> distsq[kGroup<T>];
      distsq_to_box(queries_ + first, box, dims(), distsq);
      for (int i = 0; i < kGroup<T>; ++i) {
        const int slot = first + i * kLanes<T>;
        inside |= less(distsq[i], load(bounds_ + slot)) << slot;
        touching |= less_equal(distsq[i], load(bounds_ + slot)) << slot;
      }
    }
    for (LeafMask ties = touching & ~inside; ties != 0; ties &= ties - 1) {
      const int query = lowest_bit(ties);
      inside |= LeafMask{tree_.nodes[node].lowest_id <= last_tie_ids_[query]} << query;
    }
    return inside;
  }

  void scan_leaf(int32_t leaf, LeafMask interested) {
    // Local copies, which the stores below cannot be suspected of changing.
    const int64_t dims = this->dims();
    const T* const queries = queries_;
    const T* points = tree_.points + leaf * dims * kLeafSize;
    const Id<T>* ids = tree_.ids + int64_t{leaf} * kLeafSize;
    // With so few dimensions and such wide vectors, the whole leaf stays in registers.
    T held_points[kDims * kLeafSize + 1];
    Id<T> held_ids[kLeafSize];
    if constexpr (kDims > 0 && kVectorBytes == 64) {
      for (int at = 0; at < kDims * kLeafSize; at += kLanes<T>) store(held_points + at, load(points + at));
      for (int at = 0; at < kLeafSize; at += kLanes<T>) store(held_ids + at, load(ids + at));
      points = held_points, ids = held_ids;
    }
    const SearchSpace<T> space = space_;

    scans_ += count_bits(interested);
    LeafMask crowded = 0;
    for (; interested != 0; interested &= interested - 1) {
      const int query = lowest_bit(interested);
      Candidates<T> list = {space.distsq + query * space.stride, space.ids + query * space.stride,
                            counts_[query]};
      for (int first = 0; first < kLeafSize; first += kGroupSlots<T>) {
        collect(queries + query, points + first, ids + first, dims, bounds_[query], list);
      }
      counts_[query] = list.count;
      crowded |= LeafMask{list.count >= space.crowded} << query;
    }
    for (; crowded != 0; crowded &= crowded - 1) tighten(lowest_bit(crowded));
  }

  // Appends those of kGroupSlots<T> points that are within `bound` of a query.
  static void collect(const T* query, const T* points, const Id<T>* ids, int64_t dims, T bound,
                      Candidates<T>& list) {
    Vector<T> distsq[kGroup<T>];
    distsq_to_point(points, query, dims, distsq);
    if constexpr (kVectorBytes > 16) {
      for (int i = 0; i < kGroup<T>; ++i) {
        const LaneMask within = less_equal(distsq[i], broadcast(bound));
        store_selected(list.distsq + list.count, distsq[i], within);
        store_selected(list.ids + list.count, load(ids + i * kLanes<T>), within);
        list.count += count_lanes(within);
      }
    } else {
      // With no instruction that packs lanes, it is cheaper to pick out the few that passed.
      T values[kGroupSlots<T>];
      LeafMask within = 0;
      for (int i = 0; i < kGroup<T>; ++i) {
        store(values + i * kLanes<T>, distsq[i]);
        within |= less_equal(distsq[i], broadcast(bound)) << (i * kLanes<T>);
      }
      for (; within != 0; within &= within - 1) {
        list.distsq[list.count] = values[lowest_bit(within)];
        list.ids[list.count++] = ids[lowest_bit(within)];
      }
    }
  }

  // Shortens a crowded list, and lowers the query's bound.
  void tighten(int query) {
    Candidates<T> list = list_of(query);
    bounds_[query] = thin_out(list, space_.wanted);
    last_tie_ids_[query] = -1;
    if (list.count >= space_.crowded) {
      // Ties defeated the estimate. Only sorting can tell them apart.
      const Candidates<T> nearest = sorted(list);
      list.count = nearest.count;
      std::memcpy(list.distsq, nearest.distsq, list.count * sizeof(T));
      std::memcpy(list.ids, nearest.ids, list.count * sizeof(Id<T>));
      bounds_[query] = list.distsq[list.count - 1];
      last_tie_ids_[query] = static_cast<int32_t>(list.ids[list.count - 1]);
    }
    counts_[query] = list.count;
  }

  // The wanted part of a list, in order, in the spare row of the search space.
  Candidates<T> sorted(Candidates<T> list) const {
    T* distsq = space_.distsq + kLeafSize * space_.stride;
    Id<T>* ids = space_.ids + kLeafSize * space_.stride;
    sort(list, space_.wanted, distsq, ids);
    return {distsq, ids, min(list.count, space_.wanted)};
  }

  Candidates<T> sorted_nearest(int query) const {
    // Up to this length, sorting the surplus costs less than thinning it out.
    const int64_t longest_unthinned =
        kSortsByNetwork<T> ? max<int64_t>(space_.wanted + 16, 4 * kLanes<T>) : space_.wanted + 8;
    Candidates<T> list = list_of(query);
    if (list.count > longest_unthinned) thin_out(list, space_.wanted);
    return sorted(list);
  }

  const SelectKnn<T> problem_;
  const KdTree<T> tree_;
  const SearchSpace<T> space_;
  const T* const queries_;  // [dims, kLeafSize]
  const Id<T>* const query_ids_;
  const int64_t query_count_;
  const T* const guide_;

  // A query still wants the points below its bound, and those exactly at it up to its last tie id.
  alignas(kVectorBytes) T bounds_[kLeafSize];
  int32_t last_tie_ids_[kLeafSize];
  int64_t counts_[kLeafSize] = {};
  int64_t scans_ = 0;
};

template <typename T>
LeafReport<T> search_leaf(const SelectKnn<T>& problem, const KdTree<T>& queries, int32_t leaf,
                          const KdTree<T>& neighbours, const SearchSpace<T>& space, T guess) {
  return with_dims<T>(problem.dims, [&](auto dims) {
    return LeafSearch<T, dims.kDims>(problem, queries, leaf, neighbours, space).run(guess);
  });
}

}  // namespace
}  // namespace WEIGHTSVC_LEVEL

template <typename T>
template <Level>
SearchLoops<T> SearchLoops<T>::at() {
  return {WEIGHTSVC_LEVEL::search_leaf<T>, WEIGHTSVC_LEVEL::measure_pairs<T>,
          WEIGHTSVC_LEVEL::choose_from_pairs<T>};
}

template SearchLoops<float> SearchLoops<float>::at<Level::WEIGHTSVC_LEVEL>();
template SearchLoops<double> SearchLoops<double>::at<Level::WEIGHTSVC_LEVEL>();

}  // namespace weightsvc::cpu
