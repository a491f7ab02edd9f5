// One thread's search for one point's neighbours: the point, and a heap of the nearest so far.
#pragma once

#include "runtime/cuda/kernel.h"
#include "select_knn/problem.h"

namespace weightsvc::cuda {

constexpr int kQueriesPerBlock = 64;
constexpr size_t kMaxHeapBytes = 40 * 1024;

// A search, with the two rules that radius_search adds to those of select_knn.
template <typename T>
struct Search : SelectKnn<T> {
  // Every point within max_distsq counts as lying at distance 0.
  bool ranks_by_index = false;
  // No row holds its own index, even among queries.
  bool skips_own_index = false;
};

template <typename T>
struct Candidate {
  T distsq;
  int32_t id;

  WEIGHTSVC_KERNEL bool beats(Candidate other) const {
    return distsq < other.distsq || (distsq == other.distsq && id < other.id);
  }
};

// The rows from `first` to `end` - 1, which one block searches for.
struct QueryRange {
  int32_t first;
  int32_t end;
};

// The column of a row's first neighbour.
template <typename T>
WEIGHTSVC_ANYWHERE int first_column(const SelectKnn<T>& problem) {
  return problem.has_queries() ? 0 : 1;
}

// The shared memory for a block's heaps. Zero if they do not fit: then they lie in the output rows.
template <typename T>
WEIGHTSVC_ANYWHERE size_t heap_bytes(const SelectKnn<T>& problem) {
  const size_t bytes = (problem.k - first_column(problem)) * kQueriesPerBlock * (sizeof(T) + sizeof(int32_t));
  return bytes <= kMaxHeapBytes ? bytes : 0;
}

template <typename T>
class Query {
 public:
  WEIGHTSVC_KERNEL void start(const Search<T>& problem, int32_t row, char* shared, int thread) {
    row_ = row;
    own_id_ = problem.has_queries() && !problem.skips_own_index ? kPadding : row;
    tied_up_to_ = problem.ranks_by_index ? problem.max_distsq : 0;
    dims_ = static_cast<int32_t>(problem.dims);
    point_ = problem.rows().coords + row * problem.dims;
    WEIGHTSVC_UNROLL
    for (int axis = 0; axis < kAxesInRegisters; ++axis) near_axes_[axis] = axis < dims_ ? point_[axis] : 0;

    size_ = 0;
    capacity_ = static_cast<int32_t>(problem.k - first_column(problem));
    searches_ = capacity_ > 0 && (problem.has_queries() || problem.direction == nullptr ||
                                  has_neighbours(problem.direction[row]));
    bound_ = {problem.max_distsq, INT32_MAX};
    if (heap_bytes(problem) > 0) {
      // Interleaved, so that the threads of a warp use different banks.
      stride_ = kQueriesPerBlock;
      distsq_ = reinterpret_cast<T*>(shared) + thread;
      ids_ = reinterpret_cast<int32_t*>(shared + capacity_ * stride_ * sizeof(T)) + thread;
    } else {
      stride_ = 1;
      distsq_ = problem.distsq + row * problem.k + first_column(problem);
      ids_ = problem.indices + row * problem.k + first_column(problem);
    }
  }

  WEIGHTSVC_KERNEL bool searches() const { return searches_; }
  WEIGHTSVC_KERNEL bool wants(Candidate<T> candidate) const { return candidate.beats(bound_); }

  // A point whose id is negative is nobody's neighbour.
  WEIGHTSVC_KERNEL void consider(const T* points, const int32_t* ids, int count) {
    for (int i = 0; i < count; ++i, points += dims_) {
      const Candidate<T> candidate{sum_of_squares([&](int axis, T here) { return points[axis] - here; }),
                                   ids[i]};
      if (wants(candidate) && candidate.id >= 0 && candidate.id != own_id_) keep(candidate);
    }
  }

  // Rounding is monotonic, so no point in the box comes out nearer than this.
  WEIGHTSVC_KERNEL T distsq_to_box(const T* lows, const T* highs) const {
    return sum_of_squares(
        [&](int axis, T here) { return larger(larger(lows[axis] - here, here - highs[axis]), T{0}); });
  }

  WEIGHTSVC_KERNEL void finish(const SelectKnn<T>& problem) {
    int32_t* indices = problem.indices + row_ * problem.k;
    T* distsq = problem.distsq + row_ * problem.k;
    if (!problem.has_queries()) {
      *indices++ = row_;
      *distsq++ = 0;
    }
    for (int32_t column = size_; column < capacity_; ++column) {
      indices[column] = kPadding;
      distsq[column] = 0;
    }
    // As in heapsort, the farthest goes to the place that the heap has just given up.
    while (size_ > 0) {
      const Candidate<T> farthest = get(0);
      --size_;
      replace_farthest(get(size_));
      indices[size_] = farthest.id;
      distsq[size_] = farthest.distsq;
    }
  }

 private:
  static constexpr int kAxesInRegisters = 8;

  // In the order of the axes, as on the CPU, so that both find the same ties. Distances that
  // count as equal come back as 0.
  template <typename Gap>
  WEIGHTSVC_KERNEL T sum_of_squares(Gap gap_along) const {
    T sum = 0;
    const auto add = [&](T gap) { sum += gap * gap; };
    WEIGHTSVC_UNROLL
    for (int axis = 0; axis < kAxesInRegisters; ++axis) {
      if (axis < dims_) add(gap_along(axis, near_axes_[axis]));
    }
    for (int axis = kAxesInRegisters; axis < dims_; ++axis) add(gap_along(axis, point_[axis]));
    return sum <= tied_up_to_ ? 0 : sum;
  }

  WEIGHTSVC_KERNEL Candidate<T> get(int32_t place) const {
    return {distsq_[place * stride_], ids_[place * stride_]};
  }

  WEIGHTSVC_KERNEL void put(int32_t place, Candidate<T> candidate) {
    distsq_[place * stride_] = candidate.distsq;
    ids_[place * stride_] = candidate.id;
  }

  WEIGHTSVC_KERNEL void keep(Candidate<T> candidate) {
    size_ < capacity_ ? append(candidate) : replace_farthest(candidate);
    if (size_ == capacity_) bound_ = get(0);
  }

  WEIGHTSVC_KERNEL void append(Candidate<T> candidate) {
    int32_t place = size_++;
    for (; place > 0 && get((place - 1) / 2).beats(candidate); place = (place - 1) / 2) {
      put(place, get((place - 1) / 2));
    }
    put(place, candidate);
  }

  WEIGHTSVC_KERNEL void replace_farthest(Candidate<T> candidate) {
    int32_t place = 0;
    while (place < size_ / 2) {
      int32_t child = 2 * place + 1;
      if (child + 1 < size_ && get(child).beats(get(child + 1))) ++child;
      if (!candidate.beats(get(child))) break;
      put(place, get(child));
      place = child;
    }
    put(place, candidate);
  }

  T near_axes_[kAxesInRegisters];
  const T* point_;
  T* distsq_;
  int32_t* ids_;
  Candidate<T> bound_;
  T tied_up_to_;
  int32_t row_, own_id_, dims_, size_, capacity_, stride_;
  bool searches_;
};

// What Query::consider takes as a row's id.
template <typename T>
WEIGHTSVC_KERNEL int32_t neighbour_id(const SelectKnn<T>& problem, int32_t row) {
  return problem.direction == nullptr || is_neighbour(problem.direction[row]) ? row : kPadding;
}

}  // namespace weightsvc::cuda
