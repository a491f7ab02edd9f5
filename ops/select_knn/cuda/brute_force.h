// select_knn for small events: a block's queries pass over their event, one tile in shared memory at a time.
#pragma once

#include "select_knn/cuda/query.h"

namespace weightsvc::cuda {

constexpr size_t kMaxTileBytes = kMaxSharedBytes - kMaxHeapBytes;

struct BruteForceJob {
  QueryRange queries;
  int32_t event_begin;
  int32_t event_end;
};

template <typename T>
struct BruteForce {
  static constexpr int kThreads = kQueriesPerBlock;

  static size_t bytes_per_point(int64_t dims) { return dims * sizeof(T) + sizeof(int32_t); }
  static int points_per_tile(int64_t dims) { return static_cast<int>(kMaxTileBytes / bytes_per_point(dims)); }

  Search<T> problem;
  const BruteForceJob* jobs;  // one for each block
  int tile_size;

  template <typename Block>
  WEIGHTSVC_KERNEL void operator()(const Block& block) const {
    const BruteForceJob job = jobs[block.index];
    const int active = job.queries.end - job.queries.first;
    T* points = reinterpret_cast<T*>(block.shared + heap_bytes(problem));
    int32_t* ids = reinterpret_cast<int32_t*>(points + tile_size * problem.dims);

    typename Block::template PerThread<Query<T>> queries;
    block.phase([&](int thread) {
      if (thread < active) queries[thread].start(problem, job.queries.first + thread, block.shared, thread);
    });
    for (int32_t first = job.event_begin, count = 0; first < job.event_end; first += count) {
      count = smaller(tile_size, job.event_end - first);
      block.phase([&](int thread) {
        const T* coords = problem.coords + first * problem.dims;
        for (int at = thread; at < count * problem.dims; at += kThreads) points[at] = coords[at];
        for (int at = thread; at < count; at += kThreads) ids[at] = neighbour_id(problem, first + at);
      });
      block.phase([&](int thread) {
        if (thread < active && queries[thread].searches()) queries[thread].consider(points, ids, count);
      });
    }
    block.phase([&](int thread) {
      if (thread < active) queries[thread].finish(problem);
    });
  }
};

}  // namespace weightsvc::cuda
