// Shares the events of a batch, and the leaves of an event's tree, among threads.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/cpu/kd_tree.h"
#include "runtime/cpu/thread_pool.h"

namespace weightsvc::cpu {

constexpr int kTasksPerThread = 4;  // enough to even out tasks of unequal cost

// Calls search(event, its_threads, first_worker) for each event that has queries. A small event stays on
// one thread, and in its cache. A large one is shared by all threads.
template <typename Search>
void for_each_event(int threads, int64_t events, const int64_t* row_splits, const int64_t* query_splits,
                    Search search) {
  const int64_t largest = std::max(row_splits[events], query_splits[events]);
  const int64_t small_size = std::max<int64_t>(largest / (kTasksPerThread * threads), kLeafSize);
  std::vector<int64_t> small_events;
  for (int64_t event = 0; event < events; ++event) {
    const int64_t queries = query_splits[event + 1] - query_splits[event];
    if (queries == 0) continue;
    if (std::max(queries, row_splits[event + 1] - row_splits[event]) > small_size) {
      search(event, threads, 0);
    } else {
      small_events.push_back(event);
    }
  }
  parallel_for(threads, small_events.size(), 1,
               [&](int64_t i, int64_t, int worker) { search(small_events[i], 1, worker); });
}

// Runs `task` over runs of adjacent leaves, which visit much the same nodes.
inline void for_each_run_of_leaves(int threads, int64_t leaves, const RangeTask& task) {
  constexpr int64_t kMaxLeavesPerTask = 32;
  const int64_t even_share = threads == 1 ? leaves : leaves / (kTasksPerThread * threads);
  parallel_for(threads, leaves, std::clamp<int64_t>(even_share, 1, kMaxLeavesPerTask), task);
}

}  // namespace weightsvc::cpu
