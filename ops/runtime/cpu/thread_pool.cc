#include "runtime/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace weightsvc::cpu {
namespace {

constexpr double kMinCyclesPerThread = 100'000;

// One call of parallel_for. It lives on its caller's stack.
class Job {
 public:
  Job(int threads, int64_t count, int64_t grain, const RangeTask& task)
      : threads_(threads), count_(count), grain_(grain), task_(task) {
    std::fegetenv(&float_environment_);
  }

  void work(int worker) noexcept {
    // Helpers must round as the caller does, or a result would depend on which thread computed it.
    std::fenv_t own_environment;
    std::fegetenv(&own_environment);
    std::fesetenv(&float_environment_);
    try {
      for (int64_t begin; (begin = next_.fetch_add(grain_)) < count_;) {
        task_(begin, std::min(begin + grain_, count_), worker);
      }
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    std::fesetenv(&own_environment);
  }

  // What each thread of a team runs.
  static void join(void* data) {
    Job& job = *static_cast<Job*>(data);
    if (const int worker = job.team_size_++; worker < job.threads_) job.work(worker);
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // Guarded by the pool's mutex.
  int vacancies = 0;
  int helpers_at_work = 0;
  std::condition_variable helpers_left;

 private:
  const int threads_;
  const int64_t count_;
  const int64_t grain_;
  const RangeTask& task_;
  std::fenv_t float_environment_;
  std::atomic<int64_t> next_{0};
  std::atomic<int> team_size_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

class Pool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    grow_to(helpers);
    job.vacancies = helpers;
    hiring_.push_back(&job);
    lock.unlock();
    for (int i = 0; i < helpers; ++i) job_posted_.notify_one();

    job.work(0);

    lock.lock();
    stop_hiring(job);
    job.helpers_left.wait(lock, [&] { return job.helpers_at_work == 0; });
  }

 private:
  void grow_to(int size) {
    try {
      for (; size_ < size; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system has no thread to spare. Those that exist will do the work.
    }
  }

  void stop_hiring(Job& job) {
    hiring_.erase(std::remove(hiring_.begin(), hiring_.end(), &job), hiring_.end());
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_posted_.wait(lock, [&] { return !hiring_.empty(); });
      Job& job = *hiring_.front();
      const int worker = job.vacancies--;
      if (job.vacancies == 0) stop_hiring(job);
      ++job.helpers_at_work;
      lock.unlock();
      job.work(worker);
      lock.lock();
      if (--job.helpers_at_work == 0) job.helpers_left.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::vector<Job*> hiring_;
  int size_ = 0;
};

thread_local RunOnTeam borrowed_team = nullptr;
// OpenMP's threads do not survive a fork, and a child that calls on them waits for ever.
bool is_forked_child = false;

// Never destroyed, because its threads outlive static destructors. A forked child inherits none of
// the threads and perhaps a locked mutex, so it abandons that pool for a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] {
    pool = new Pool;
    is_forked_child = true;
  });
  return new Pool;
}();

std::atomic<int> requested_threads{0};

int usable_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

int thread_limit() {
  const int requested = requested_threads;
  return requested > 0 ? requested : usable_cpus();
}

void set_thread_limit(int threads) { requested_threads = threads; }

void borrow_team(RunOnTeam team) { borrowed_team = team; }

int threads_for(double cycles) {
  const double worthwhile = cycles / kMinCyclesPerThread;
  return worthwhile < 2 ? 1 : static_cast<int>(std::min<double>(worthwhile, thread_limit()));
}

void parallel_for(int threads, int64_t count, int64_t grain, const RangeTask& task) {
  const int64_t ranges = (count + grain - 1) / grain;
  const int helpers = static_cast<int>(std::min<int64_t>(threads, ranges)) - 1;
  if (helpers <= 0) {
    for (int64_t begin = 0; begin < count; begin += grain) task(begin, std::min(begin + grain, count), 0);
    return;
  }
  Job job(helpers + 1, count, grain, task);
  if (borrowed_team != nullptr && !is_forked_child) {
    // The whole team, since OpenMP ends the threads that a smaller one leaves out.
    borrowed_team(Job::join, &job, 0, 0);
  } else {
    pool->run(job, helpers);
  }
  job.rethrow();
}

}  // namespace weightsvc::cpu
