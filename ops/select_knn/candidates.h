// Top-k without a heap. Candidates pile up unsorted, are thinned out now and then, and are sorted once. Both
// steps use vector comparisons, so they have few branches to mispredict.
#pragma once

#include "runtime/cpu/sorting_network.h"
#include "select_knn/cpu.h"

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

// Both arrays have room for 2 * kMaxLanes entries beyond `count`.
template <typename T>
struct Candidates {
  T* distsq;
  Id<T>* ids;
  int64_t count;
};

constexpr int kCountingUnroll = 4;

// A list that is thinned out has at least this many.
template <typename T>
constexpr int kSamples = kLanes<T> < 8 ? 8 : kLanes<T>;

// With fewer lanes, counting sorts a list faster than the network does.
template <typename T>
constexpr bool kSortsByNetwork = kLanes<T> >= 8;

template <typename T>
constexpr int kLongestVectorSort = 64 * kLanes<T>;

// Lets loops run past the end of a list: NaN is never counted or kept.
template <typename T>
void seal(Candidates<T> list) {
  for (int i = 0; i < kCountingUnroll; i += kLanes<T>)
    store(list.distsq + list.count + i, broadcast(kNan<T>));
}

// For each lane of kVectors vectors at `distsq`, how many candidates of a sealed list are nearer than it.
template <int kVectors, typename T>
void count_nearer(Candidates<T> list, const T* distsq, Vector<Id<T>>* counts) {
  // Several sums at once, so that none waits for the one before.
  constexpr int kWays = kVectors == 1 ? 2 : 1;
  Vector<T> lanes[kVectors];
  Vector<Id<T>> sums[kWays][kVectors] = {};
  for (int v = 0; v < kVectors; ++v) lanes[v] = load(distsq + v * kLanes<T>);
  for (int64_t i = 0; i < list.count; i += kCountingUnroll) {
    for (int j = 0; j < kCountingUnroll; ++j) {
      const Vector<T> other = broadcast(list.distsq[i + j]);
      for (int v = 0; v < kVectors; ++v)
        sums[j % kWays][v] = count_if_less(sums[j % kWays][v], other, lanes[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) counts[v] = kWays == 1 ? sums[0][v] : sums[0][v] + sums[kWays - 1][v];
}

// The smallest of a sealed list's last distances that has `wanted` candidates below it, or infinity. The
// last ones came from the farthest leaves, and so lie thickest where the cutoff does.
template <typename T>
T estimate_cutoff(Candidates<T> list, int64_t wanted) {
  constexpr int kVectors = kSamples<T> / kLanes<T>;
  const T* samples = list.distsq + list.count - kSamples<T>;
  Vector<Id<T>> nearer[kVectors];
  count_nearer<kVectors>(list, samples, nearer);
  Vector<T> cutoffs = broadcast(kInfinity<T>);
  for (int v = 0; v < kVectors; ++v) {
    cutoffs = nearer[v] >= static_cast<Id<T>>(wanted) ? min(load(samples + v * kLanes<T>), cutoffs) : cutoffs;
  }
  return lowest_lane<T>(cutoffs);
}

// Drops most of the candidates that are not among the `wanted` nearest. Returns a distance that all of
// the wanted are below, or infinity if it found none.
template <typename T>
T thin_out(Candidates<T>& list, int64_t wanted) {
  seal(list);
  const T cutoff = estimate_cutoff(list, wanted);
  if (cutoff == kInfinity<T>) return cutoff;
  const Candidates<T> all = list;
  int64_t kept = 0;
  for (int64_t i = 0; i < all.count; i += kLanes<T>) {
    const Vector<T> distsq = load(all.distsq + i);
    const LaneMask keep = less(distsq, broadcast(cutoff));
    store_selected(all.distsq + kept, distsq, keep);
    store_selected(all.ids + kept, load(all.ids + i), keep);
    kept += count_lanes(keep);
  }
  list.count = kept;
  return cutoff;
}

// Candidates at one distance share a rank. This orders each such group by insertion.
template <typename T>
void place_ties(Candidates<T> list, const Id<T>* ranks, T* sorted_distsq, Id<T>* sorted_ids) {
  int32_t placed[kLongestVectorSort<T>];
  std::memset(placed, 0, list.count * sizeof placed[0]);
  for (int64_t i = 0; i < list.count; ++i) {
    int64_t place = ranks[i] + placed[ranks[i]]++;
    sorted_distsq[place] = list.distsq[i];
    for (; place > ranks[i] && sorted_ids[place - 1] > list.ids[i]; --place) {
      sorted_ids[place] = sorted_ids[place - 1];
    }
    sorted_ids[place] = list.ids[i];
  }
}

// Writes the `wanted` nearest in order, unless two are too close to tell apart this way. Then it returns
// false.
//
// The bits of a distance order as an integer's do. Its lowest ones give way to the candidate's position in
// the list, so that the network has only one array to sort.
template <typename T>
bool sort_distinct(Candidates<T> list, int64_t wanted, T* sorted_distsq, Id<T>* sorted_ids) {
  constexpr Id<T> kPositionBits = kNetworkSize - 1;
  Id<T> keys[kNetworkSize + kLanes<T>];
  for (int first = 0; first < list.count; first += kLanes<T>) {
    const auto bits = (Vector<Id<T>>)load(list.distsq + first);
    store(keys + first, (bits & ~kPositionBits) | (lane_numbers<Id<T>>() + first));
  }
  sort_by_network(keys, static_cast<int>(list.count));
  const auto count = static_cast<int>(list.count);
  const auto pairs = static_cast<Id<T>>(min(wanted, list.count - 1));
  LaneMask too_close = 0;
  for (int first = 0; first < min(wanted, list.count); first += kLanes<T>) {
    const Vector<Id<T>> own = load(keys + first), next = load(keys + first + 1);
    const Vector<Id<T>> positions = min(own & kPositionBits, broadcast<Id<T>>(count - 1));
    store(sorted_distsq + first, look_up(list.distsq, count, positions));
    store(sorted_ids + first, look_up(list.ids, count, positions));
    const auto is_close = ((own ^ next) <= kPositionBits) & (lane_numbers<Id<T>>() < pairs - first);
    too_close |= less(is_close ? Vector<T>{} : broadcast(T{1}), broadcast(T{1}));
  }
  return too_close == 0;
}

// Sorts at least the `wanted` nearest by distance, then id. Where the network cannot, a candidate's place is
// the number of nearer ones.
template <typename T>
void sort(Candidates<T> list, int64_t wanted, T* sorted_distsq, Id<T>* sorted_ids) {
  if (kSortsByNetwork<T> && list.count <= kNetworkSize &&
      sort_distinct(list, wanted, sorted_distsq, sorted_ids))
    return;
  if (list.count > kLongestVectorSort<T>) {
    return sort_long_list(list.distsq, list.ids, list.count, sorted_distsq, sorted_ids);
  }
  seal(list);
  Id<T> ranks[kLongestVectorSort<T>];
  Vector<Id<T>> rank_sums{};
  for (int64_t i = 0; i < list.count;) {
    Vector<Id<T>> nearer[3];
    const int64_t vectors = min<int64_t>((list.count - i + kLanes<T> - 1) / kLanes<T>, 3);
    vectors == 3   ? count_nearer<3>(list, list.distsq + i, nearer)
    : vectors == 2 ? count_nearer<2>(list, list.distsq + i, nearer)
                   : count_nearer<1>(list, list.distsq + i, nearer);
    for (int v = 0; v < vectors; ++v, i += kLanes<T>) {
      store(ranks + i, nearer[v]);
      rank_sums += nearer[v];
    }
  }
  const bool all_distinct = sum_of_lanes<Id<T>>(rank_sums) == list.count * (list.count - 1) / 2;
  if (!all_distinct) return place_ties(list, ranks, sorted_distsq, sorted_ids);
  for (int64_t i = 0; i < list.count; ++i) {
    sorted_distsq[ranks[i]] = list.distsq[i];
    sorted_ids[ranks[i]] = list.ids[i];
  }
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
