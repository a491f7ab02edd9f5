// Sorts the points of all trees at once, as a kd-tree would: each step sorts runs of slots along their widest
// axis, and the next step takes runs of half the length. A poor order would cost time, but never exactness.
#pragma once

#include <algorithm>
#include <vector>

#include "select_knn/cuda/forest.h"
#include "select_knn/problem.h"

namespace weightsvc::cuda {

// The slots of up to kLanes leaves of one tree, which one block sorts in shared memory.
struct Branch {
  static constexpr int kSlots = kLanes * kLanes;

  Tree tree;
  int32_t number;  // within its tree

  WEIGHTSVC_KERNEL int64_t first_slot() const { return tree.first_slot() + number * kSlots; }
  WEIGHTSVC_KERNEL int slots() const { return smaller(kLanes, tree.leaves() - number * kLanes) * kLanes; }
  WEIGHTSVC_KERNEL int32_t points_from_here() const { return tree.points - number * kSlots; }
};

// The direction in which a run is sorted.
template <typename T>
struct Direction {
  int64_t axis;
  T origin;  // keys are floats, which tell close values apart only near zero
};

template <typename T>
struct Coordinates {
  const T* values;
  int64_t dims;

  WEIGHTSVC_KERNEL T of(int32_t row, int64_t axis) const { return values[row * dims + axis]; }

  // Returns a number that rises along the direction, and is highest for padding.
  WEIGHTSVC_KERNEL uint32_t key_of(int32_t row, Direction<T> direction) const {
    if (row < 0) return UINT32_MAX;
    const uint32_t bits = bits_of(static_cast<float>(of(row, direction.axis) - direction.origin));
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // Finds the axis along which a sample of a run's points spreads most. The lanes share out the axes.
  template <typename Warp, typename RowAt>
  WEIGHTSVC_KERNEL void choose(const Warp& warp, int64_t points, RowAt row_at, Direction<T>& chosen) const {
    constexpr int kSamples = 16;
    typename Warp::template PerLane<int64_t> axes{};
    const int widest_lane = lane_of_lowest(warp, [&](int lane) {
      T widest = -1;
      for (int64_t axis = lane; axis < dims; axis += kLanes) {
        T low = kInfinity<T>, high = -kInfinity<T>;
        WEIGHTSVC_UNROLL
        for (int sample = 0; sample < kSamples; ++sample) {
          const T value = of(row_at((2 * sample + 1) * points / (2 * kSamples)), axis);
          low = smaller(low, value);
          high = larger(high, value);
        }
        if (high - low > widest) widest = high - low, axes[lane] = axis;
      }
      return widest < 0 ? kNoRank : INT32_MAX - (bits_of(static_cast<float>(widest)) & INT32_MAX);
    });
    warp.each([&](int lane) {
      if (lane == widest_lane) chosen = {axes[lane], of(row_at(points / 2), axes[lane])};
    });
  }
};

// The kernels with a thread for each slot are launched for Branch::kSlots of every branch.
struct ListRows {
  const Branch* branches;
  int32_t* rows;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const Branch branch = branches[at / Branch::kSlots];
    const int place = at % Branch::kSlots;
    if (place >= branch.slots()) return;
    const int32_t first_row = branch.tree.first_row + branch.number * Branch::kSlots;
    rows[branch.first_slot() + place] = place < branch.points_from_here() ? first_row + place : kPadding;
  }
};

// A step whose runs are several branches long. One radix sort orders all of them.
template <typename T>
struct LongRuns {
  Coordinates<T> coords;
  const Branch* branches;
  int32_t branches_per_run;
  const int32_t* rows;
  Direction<T>* directions;  // at each run's first branch
};

template <typename T>
struct ChooseDirections : LongRuns<T> {
  static constexpr int kThreads = kLanes;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const Branch branch = this->branches[block.index];
    if (branch.number % this->branches_per_run != 0) return;
    const int64_t points =
        smaller<int64_t>(branch.points_from_here(), int64_t{this->branches_per_run} * Branch::kSlots);
    const auto row_at = [&](int64_t place) { return this->rows[branch.first_slot() + place]; };
    block.phase_in_warps(
        [&](const auto& warp) { this->coords.choose(warp, points, row_at, this->directions[block.index]); });
  }
};

// Keys that keep each point in its run, and order it there. The sort has fewer passes if they are short.
template <typename T>
struct MakeKeys : LongRuns<T> {
  static constexpr int kPositionBits = 24;

  uint64_t* keys;

  WEIGHTSVC_KERNEL void operator()(int64_t at) const {
    const Branch branch = this->branches[at / Branch::kSlots];
    if (at % Branch::kSlots >= branch.slots()) return;
    const int64_t slot = branch.first_slot() + at % Branch::kSlots;
    const uint64_t run = at / Branch::kSlots - branch.number % this->branches_per_run;
    const uint32_t position = this->coords.key_of(this->rows[slot], this->directions[run]);
    keys[slot] = run << kPositionBits | position >> (32 - kPositionBits);
  }
};

// All steps whose runs lie within one branch.
template <typename T>
struct SortBranch {
  static constexpr int kThreads = Branch::kSlots / 2;

  struct Shared {
    uint64_t entries[Branch::kSlots];  // a key, and below it a row
    Direction<T> directions[kThreads / kLanes];
  };

  Coordinates<T> coords;
  const Branch* branches;
  int32_t* rows;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const Branch branch = branches[block.index];
    const int slots = branch.slots(), points = smaller(slots, branch.points_from_here());
    if (slots == kLanes) return;
    Shared& shared = *reinterpret_cast<Shared*>(block.shared);
    const auto row_at = [&](int64_t place) { return static_cast<int32_t>(shared.entries[place]); };
    const auto for_each_point = [&](auto body) {
      block.phase([&](int thread) {
        for (int place = thread; place < points; place += kThreads) body(place);
      });
    };

    for_each_point([&](int place) { shared.entries[place] = rows[branch.first_slot() + place]; });
    for (int length = 1 << bit_width(slots - 1); length > kLanes; length /= 2) {
      block.phase_in_warps([&](const auto& warp) {
        const int first = warp.number * length;
        if (first >= points) return;
        const auto row_of_run = [&](int64_t place) { return row_at(first + place); };
        coords.choose(warp, smaller(length, points - first), row_of_run, shared.directions[warp.number]);
      });
      for_each_point([&](int place) {
        const uint64_t key = coords.key_of(row_at(place), shared.directions[place / length]);
        shared.entries[place] = key << 32 | row_at(place);
      });
      sort_runs(block, shared.entries, points, length);
    }
    for_each_point([&](int place) { rows[branch.first_slot() + place] = row_at(place); });
  }

  // A bitonic sort in which the smaller of a pair always goes first, so that the last run may be short.
  template <typename Block>
  static WEIGHTSVC_KERNEL void sort_runs(const Block& block, uint64_t* entries, int count, int length) {
    for (int merged = 2; merged <= length; merged *= 2) {
      for (int gap = merged / 2; gap > 0; gap /= 2) {
        block.phase([&](int thread) {
          const int first = 2 * thread - (thread & (gap - 1));
          const int second = gap == merged / 2 ? first ^ (merged - 1) : first + gap;
          if (second >= count) return;
          const uint64_t a = entries[first], b = entries[second];
          if (b < a) entries[first] = b, entries[second] = a;
        });
      }
    }
  }
};

// Returns the row for each slot. Padding stays at the end of each tree, since the radix sort is stable.
template <typename Machine, typename T>
int32_t* sort_points(Machine& machine, Coordinates<T> coords, const Branch* branches, int64_t branch_count,
                     int32_t most_branches_in_a_tree, int64_t slots) {
  int32_t* rows = nullptr;
  if (most_branches_in_a_tree <= 1) {
    rows = machine.template allocate<int32_t>(slots);
    machine.for_each(branch_count * Branch::kSlots, ListRows{branches, rows});
  } else {
    Pairs order(machine, slots);
    Direction<T>* directions = machine.template allocate<Direction<T>>(branch_count);
    machine.for_each(branch_count * Branch::kSlots, ListRows{branches, order.values});
    for (int32_t length = 1 << bit_width(most_branches_in_a_tree - 1); length > 1; length /= 2) {
      const LongRuns<T> runs{coords, branches, length, order.values, directions};
      machine.for_each_block(branch_count, 0, ChooseDirections<T>{runs});
      machine.for_each(branch_count * Branch::kSlots, MakeKeys<T>{runs, order.keys});
      machine.sort(order, 0, MakeKeys<T>::kPositionBits + bit_width(branch_count - 1));
    }
    rows = order.values;
  }
  machine.for_each_block(branch_count, sizeof(typename SortBranch<T>::Shared),
                         SortBranch<T>{coords, branches, rows});
  return rows;
}

}  // namespace weightsvc::cuda
