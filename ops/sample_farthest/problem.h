#pragma once

#include "runtime/conventions.h"

namespace weightsvc {

// Farthest-point sampling. After an event's first pick, each is the point whose nearest earlier pick is
// farthest away. The lower index wins a tie, so once only duplicates of earlier picks are left, the event's
// first point is picked again. op.h has checked the three arrays that lie in host memory.
template <typename T>
struct SampleFarthest {
  int64_t points;
  int64_t dims;
  int64_t events;
  const T* coords;               // [points, dims]
  const int64_t* row_splits;     // [events + 1], always in host memory
  const int64_t* sample_splits;  // [events + 1], always in host memory: where each event's picks start
  const int64_t* first_picks;    // [events], always in host memory, counted from the event's start
  int64_t* picks;                // out: [sample_splits[events]], rows of `coords`
};

// A point, and the squared distance to its nearest pick.
template <typename T>
struct Remote {
  T distsq;
  int32_t id;
};

}  // namespace weightsvc
