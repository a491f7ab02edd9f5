// Threads for the kernels: the caller's, if it lends them, and otherwise those of a process-wide pool.
#pragma once

#include <cstdint>
#include <functional>

namespace weightsvc::cpu {

// How many threads one kernel may use, the calling one included.
int thread_limit();

// Zero, the default, means one for each CPU that the process may run on.
void set_thread_limit(int threads);

// Runs task(data) on `threads` threads at once, or with 0 on the usual number, and waits for them. This is
// the signature of GOMP_parallel, which OpenMP's runtimes export.
using RunOnTeam = void (*)(void (*task)(void* data), void* data, unsigned threads, unsigned flags);

// Makes the calling thread's kernels run on OpenMP's team of threads, or with null on the pool. OpenMP's idle
// threads spin for milliseconds, so a pool beside them would get only half of each core.
void borrow_team(RunOnTeam team);

// How many threads repay their waking, for work of roughly `cycles` CPU cycles.
int threads_for(double cycles);

// `worker` is below the `threads` of the call and belongs to one thread, so it can index scratch space.
using RangeTask = std::function<void(int64_t begin, int64_t end, int worker)>;

// Runs `task` over [0, count) in ranges of `grain` items, and rethrows the first exception.
// The caller works too, so calls finish even when they are nested or the pool is busy.
void parallel_for(int threads, int64_t count, int64_t grain, const RangeTask& task);

}  // namespace weightsvc::cpu
