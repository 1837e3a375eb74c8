// How a thread waits for something that it can only poll.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <sstream>
#include <string>
#include <thread>

namespace pytorch_mpi {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// Zero means "never" to PyTorch. So does a time-out that would overflow the clock's nanoseconds.
inline Duration bounded(Duration timeout) {
  constexpr Duration kNever = std::chrono::hours(24 * 365 * 50);
  return timeout > Duration::zero() ? std::min(timeout, kNever) : kNever;
}

inline std::string in_seconds(Duration duration) {
  std::ostringstream text;
  text << std::chrono::duration<double>(duration).count() << " s";
  return text.str();
}

// Spins at first for latency, then yields to ranks that share the core, then sleeps.
class Backoff {
 public:
  // Returns true once the wait is long enough to afford checks for time-outs and lost peers.
  bool pause() {
    const auto now = Clock::now();
    if (!started_) started_ = now;
    waited_ = now - *started_;
    if (waited_ < kSpinFor) return false;
    if (waited_ < kYieldFor) {
      std::this_thread::yield();
      return false;
    }
    // In proportion, so that oversleeping adds only a small share to any wait.
    std::this_thread::sleep_for(std::min<Clock::duration>(waited_ / 16, kLongestSleep));
    return true;
  }

  bool exceeded(Duration timeout) const {
    return std::chrono::duration_cast<Duration>(waited_) >= bounded(timeout);
  }

  void reset() { *this = Backoff(); }

 private:
  static constexpr std::chrono::microseconds kSpinFor{20};
  static constexpr std::chrono::microseconds kYieldFor{2000};
  static constexpr std::chrono::microseconds kLongestSleep{2000};

  std::optional<Clock::time_point> started_;
  Clock::duration waited_{};
};

// Time for the last messages of a rank that has exited to arrive. It counts polls as well as
// time, because a process that was descheduled has not looked for them.
class GracePeriod {
 public:
  bool is_over() {
    if (polls_++ == 0) started_ = Clock::now();
    return polls_ > 100 && Clock::now() - started_ > Duration(500);
  }

 private:
  Clock::time_point started_;
  long polls_ = 0;
};

}  // namespace pytorch_mpi
