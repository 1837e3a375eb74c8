// A collective, a send or a receive that has been posted.
#pragma once

#include <optional>

#include "comm/gate.hpp"
#include "core/base/errors.hpp"
#include "core/base/memory.hpp"
#include "core/base/waiting.hpp"

namespace pytorch_mpi {

class Progress;
class Request;

// What a request waits for before it starts, and what it signals at its end. They are called by
// whichever thread drives its queue, and either may be empty.
struct Triggers {
  IsDone start{};
  // However it has ended. That is before test() says so, and before the next collective starts.
  std::function<void(const Request&)> end{};
};

// Any thread may use it. Once it has ended, nothing uses its memory, unless it was_abandoned().
class Request : public std::enable_shared_from_this<Request> {
 public:
  virtual ~Request() = default;

  // Whether it has ended.
  bool test() const { return has_ended_.load(std::memory_order_acquire); }
  // Drives its queue so many times at most, without sleeping, and leaves the rest to the progress
  // thread. Returns test(). If the caller `will_likely_wait`, that thread may start up to 4 ms
  // late, which spares waking it.
  bool poll(int times, bool will_likely_wait = false);
  // Drives its queue until it has ended, `limit` has passed or the gate has closed. Returns test().
  // The time-out of a send or receive counts from here, unless there is a limit.
  bool wait(std::optional<Duration> limit = std::nullopt);
  // Starts that time-out with no thread waiting, and keeps the gate open until the end.
  void wait_in_background();
  // It ends soon with this error. A collective takes its group's others with it.
  void cancel(const std::string& cause);

  // "all_reduce", or "send to rank 1 with tag 0". Ask for these only at its end, or after it.
  virtual std::string name() const = 0;
  virtual int peer() const { return -1; }
  const std::exception_ptr& error() const { return error_; }
  // Its queue has failed while it ran, so a device that is stuck may yet copy its memory.
  bool was_abandoned() const { return was_abandoned_; }

  const Clock::duration timeout;
  const uint64_t id;  // The poster's own number for it, which observers can go by.

 protected:
  Request(std::shared_ptr<Progress> progress, Triggers triggers, Clock::duration timeout,
          uint64_t id)
      : timeout(timeout), id(id), progress_(std::move(progress)), triggers_(std::move(triggers)) {}

  const std::shared_ptr<Progress> progress_;
  Triggers triggers_;
  Gate::Pass pass_;  // While a request has one, the rank does not exit.

 private:
  friend class Progress;

  std::exception_ptr error_;
  bool was_abandoned_ = false;
  std::atomic<bool> has_ended_{false};
};

}  // namespace pytorch_mpi
