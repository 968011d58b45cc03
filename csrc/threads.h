// Keeps a team of threads quick when other programs want the same cores.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "kernels.h"

#ifdef __linux__
#include <sched.h>
#include <sys/resource.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace crg {

inline int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// On a busy machine the system may put two of a team's threads on one core. They then wait for each other
// in every parallel loop, torch's too. This moves the caller off that core, and leaves it free to run anywhere.
inline void leave_core([[maybe_unused]] int core, [[maybe_unused]] Index threads) {
#ifdef __linux__
  cpu_set_t allowed, others;
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < threads) return;
  others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

// OpenMP's barrier spins for milliseconds, which uses up the turn of a thread that shares its core. Here
// such a thread soon sleeps. One that has a core to itself spins on: if it slept, the system would move its
// partner onto that core, and the two would then wait for each other in every one of torch's parallel loops.
class Barrier {
 public:
  void wait(Index threads) {
    const unsigned round = round_;
    if (++arrived_ == threads) return release();
    const Clock::time_point start = Clock::now();
    for (int spins = 1; round_ == round; ++spins) {
      if (spins % 32 == 0 && should_sleep(start)) return sleep(round);
#ifdef __SSE2__
      _mm_pause();
#endif
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kShortWait{100};  // Several times what waking a thread costs.
  static constexpr std::chrono::milliseconds kLongWait{20};    // Several of the system's time slices.

  static bool should_sleep(Clock::time_point start) {
    const Clock::time_point now = Clock::now();
    return now - start > kShortWait && (now - start > kLongWait || shares_core(now));
  }

  // Whether this thread has been made to give way more than once in the latest long wait's time.
  static bool shares_core(Clock::time_point now) {
#ifdef __linux__
    thread_local Clock::time_point counted_at;
    thread_local long counted = 0;
    thread_local bool shares = false;
    if (now - counted_at > kLongWait) {
      rusage usage;
      getrusage(RUSAGE_THREAD, &usage);
      shares = (usage.ru_nivcsw - counted) * kLongWait > now - counted_at;
      counted = usage.ru_nivcsw, counted_at = now;
    }
    return shares;
#else
    return true;
#endif
  }

  void release() {
    arrived_ = 0;
    ++round_;
    if (!sleepers_) return;
    { const std::lock_guard lock(mutex_); }  // A sleeper that has not seen the new round is now waiting.
    woken_.notify_all();
  }

  void sleep(unsigned round) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, [&] { return round_ != round; });
    --sleepers_;
  }

  alignas(64) std::atomic<Index> arrived_{0};
  std::atomic<unsigned> round_{0}, sleepers_{0};
  std::mutex mutex_;
  std::condition_variable woken_;
};

}  // namespace crg
