// The nearest points that a warp has found so far for one query, as a sorted list in shared memory.
#pragma once

#include "runtime/cuda/kernel.h"

namespace weightsvc::cuda {

// Aligned, so that one instruction moves it.
template <typename T>
struct alignas(2 * sizeof(T)) Candidate {
  T distsq;
  int32_t id;

  // It beats no other candidate.
  static WEIGHTSVC_KERNEL Candidate nobody() { return {kInfinity<T>, INT32_MAX}; }

  WEIGHTSVC_KERNEL bool beats(Candidate other) const {
    return (distsq < other.distsq) | ((distsq == other.distsq) & (id < other.id));
  }
};

// Candidates that are offered wait beside the list, and are then merged into it together, a lane for each.
template <typename T, typename Warp>
class Nearest {
 public:
  template <typename Value>
  using PerLane = typename Warp::template PerLane<Value>;

  // It keeps up to `capacity` candidates that rank between `after` and `before`. `memory` has room for
  // kLanes more than that.
  WEIGHTSVC_KERNEL Nearest(const Warp& warp, Candidate<T>* memory, int capacity, Candidate<T> after,
                           Candidate<T> before)
      : warp_(warp),
        waiting_(memory),
        listed_(memory + kLanes),
        capacity_(capacity),
        after_(after),
        before_(before) {}

  WEIGHTSVC_KERNEL bool wants(Candidate<T> candidate) const { return candidate.beats(before_); }

  WEIGHTSVC_KERNEL void offer(PerLane<Candidate<T>>& candidates) {
    const auto is_wanted = [&](int lane) { return wants(candidates[lane]) & after_.beats(candidates[lane]); };
    uint32_t wanted = warp_.ballot(is_wanted);
    if (wanted == 0) return;
    if (waiting_count_ + count_bits(wanted) > kLanes) {
      merge();
      wanted = warp_.ballot(is_wanted);
    }
    warp_.each([&](int lane) {
      const int place = waiting_count_ + count_bits(wanted & ((1u << lane) - 1));
      if (wanted >> lane & 1) waiting_[place] = candidates[lane];
    });
    waiting_count_ += count_bits(wanted);
    // A merge takes time, but lets the search skip more. It pays once it would change much of the list.
    const bool would_fill_the_list = size_ < capacity_ && size_ + waiting_count_ >= capacity_;
    if (would_fill_the_list || waiting_count_ > capacity_ / 2) merge();
  }

  // Moves the waiting candidates into the list. A candidate's new place is the number of those that beat it.
  WEIGHTSVC_KERNEL void merge() {
    if (waiting_count_ == 0) return;
    PerLane<Candidate<T>> newcomers{};
    PerLane<int> ranks{}, places{};
    warp_.each([&](int lane) {
      if (lane >= waiting_count_) return;
      newcomers[lane] = waiting_[lane];
      for (int other = 0; other < waiting_count_; ++other)
        ranks[lane] += waiting_[other].beats(newcomers[lane]);
      places[lane] = ranks[lane] + count_better(listed_, size_, newcomers[lane]);
    });
    warp_.each([&](int lane) {
      if (lane < waiting_count_) waiting_[ranks[lane]] = newcomers[lane];
    });
    make_room();
    warp_.each([&](int lane) {
      if (lane < waiting_count_ && places[lane] < capacity_) listed_[places[lane]] = newcomers[lane];
    });
    size_ = smaller(size_ + waiting_count_, capacity_);
    waiting_count_ = 0;
    if (size_ == capacity_) before_ = listed_[size_ - 1];
  }

  // These two tell of the list as the last merge left it.
  WEIGHTSVC_KERNEL int size() const { return size_; }
  WEIGHTSVC_KERNEL Candidate<T> operator[](int place) const { return listed_[place]; }

 private:
  // Moves each listed candidate back by the number of waiting ones that beat it. Those are sorted by now.
  WEIGHTSVC_KERNEL void make_room() const {
    for (int end = size_; end > 0 && waiting_[0].beats(listed_[end - 1]); end -= kLanes) {
      PerLane<Candidate<T>> moved{};
      PerLane<int> places{};
      warp_.each([&](int lane) {
        const int place = end - 1 - lane;
        places[lane] = capacity_;
        if (place < 0) return;
        moved[lane] = listed_[place];
        places[lane] = place + count_better(waiting_, waiting_count_, moved[lane]);
      });
      warp_.each([&](int lane) {
        if (places[lane] < capacity_) listed_[places[lane]] = moved[lane];
      });
    }
  }

  // A binary search in which all lanes take the same number of steps.
  static WEIGHTSVC_KERNEL int count_better(const Candidate<T>* sorted, int count, Candidate<T> candidate) {
    if (count == 0) return 0;
    int first = 0;
    for (; count > 1; count -= count / 2) {
      if (sorted[first + count / 2].beats(candidate)) first += count / 2;
    }
    return first + sorted[first].beats(candidate);
  }

  const Warp warp_;
  Candidate<T>* const waiting_;
  Candidate<T>* const listed_;
  const int capacity_;
  const Candidate<T> after_;
  Candidate<T> before_;
  int size_ = 0;
  int waiting_count_ = 0;
};

}  // namespace weightsvc::cuda
