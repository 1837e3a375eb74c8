// How a thread waits for something that it can only poll.
#pragma once

#include <algorithm>
#include <chrono>
#include <sstream>
#include <string>
#include <thread>

namespace pytorch_mpi {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// Zero means "never". So does a time-out that would overflow the clock's nanoseconds.
inline Duration bounded(Duration timeout) {
  constexpr Duration kNever = std::chrono::hours(24 * 365 * 50);
  return timeout > Duration::zero() ? std::min(timeout, kNever) : kNever;
}

inline std::string in_seconds(Clock::duration duration) {
  std::ostringstream text;
  text << std::chrono::duration<double>(duration).count() << " s";
  return text.str();
}

// Counts the time for which this process has run, so that a job that was suspended does not time
// out as it resumes. Call tick() at least every kLongestNap.
class Stopwatch {
 public:
  static constexpr Duration kLongestNap{50};

  Clock::duration tick() {
    const auto now = Clock::now();
    if (now > last_tick_) elapsed_ += std::min<Clock::duration>(now - last_tick_, 5 * kLongestNap);
    last_tick_ = now;
    return elapsed_;
  }

 private:
  Clock::time_point last_tick_ = Clock::time_point::max();  // So the first tick adds nothing.
  Clock::duration elapsed_{};
};

// Whether the user wants this thread to stop waiting. The extension makes that Ctrl-C.
inline bool (*is_interrupted)() = [] { return false; };

// Spins at first for latency, then yields to ranks that share the core, then sleeps.
class Backoff {
 public:
  // If anything has moved, polling is quick again. With a `nap`, it sleeps at least that long in
  // place of spinning and yielding, which take a share of the core from threads that compute.
  void pause(bool anything_moved = false, Clock::duration nap = {}) {
    waited_ = stopwatch_.tick();
    if (anything_moved) last_activity_ = waited_;
    const Clock::duration idle = waited_ - last_activity_;
    if (idle >= kYieldFor || (idle >= kSpinFor && nap.count())) {
      // In proportion, so that oversleeping adds only a small share to any wait.
      std::this_thread::sleep_for(
          std::min<Clock::duration>(std::max(idle / 16, nap), kLongestSleep));
    } else if (idle >= kSpinFor) {
      std::this_thread::yield();
    }
  }

  Clock::duration waited() const { return waited_; }
  // Hold no lock, since asking can take long.
  bool is_interrupted() const {
    return waited_ >= Stopwatch::kLongestNap && pytorch_mpi::is_interrupted();
  }

 private:
  static constexpr std::chrono::microseconds kSpinFor{20};
  static constexpr std::chrono::microseconds kYieldFor{2000};
  static constexpr std::chrono::microseconds kLongestSleep{2000};

  Stopwatch stopwatch_;
  Clock::duration waited_{};
  Clock::duration last_activity_{};
};

template <typename Condition>
void wait_until(Condition holds) {
  for (Backoff backoff; !holds();) backoff.pause();
}

}  // namespace pytorch_mpi
