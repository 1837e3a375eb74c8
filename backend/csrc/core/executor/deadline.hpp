// Decides when waiting for other ranks is in vain.
#pragma once

#include "core/base/errors.hpp"
#include "core/base/waiting.hpp"
#include "core/transports/transport.hpp"

namespace pytorch_mpi {

// Make a new one whenever something that is awaited has come.
class Deadline {
 public:
  Deadline(Members& members, Clock::duration timeout) : members_(&members), timeout_(timeout) {}

  // Call after each poll in vain. Returns whether the wait is long enough to afford checks.
  bool tick(bool anything_moved);
  Clock::duration waited() const { return waited_; }
  bool has_passed() const { return waited_ >= timeout_; }
  std::string timed_out() const { return "timed out after " + in_seconds(timeout_); }

  // Throws if it has passed, or if one of these has exited.
  void check_for(const std::vector<int>& late_peers);
  // Call for as long as an awaited peer has exited. Its last messages get time to arrive.
  bool is_grace_over();

 private:
  Members* members_;
  Clock::duration timeout_;
  Stopwatch stopwatch_;
  Clock::duration waited_{};
  // Polls count as well as time, because a process that was descheduled has not looked.
  long polls_in_grace_ = 0;
  Clock::duration grace_began_{};
};

CommunicationError device_timed_out(Clock::duration timeout, const char* task);
// Polls, since waiting inside the device's driver would spin and could not time out. It cannot be
// cancelled, because the device may be using the caller's memory.
void await_device(const IsDone& is_done, Clock::duration timeout, const char* task);

}  // namespace pytorch_mpi
