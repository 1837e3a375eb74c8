#include "core/executor/deadline.hpp"

namespace pytorch_mpi {

bool Deadline::tick(bool anything_moved) {
  if (anything_moved) polls_in_grace_ = 0;
  waited_ = stopwatch_.tick();
  return waited_ >= Duration(2) || has_passed();
}

void Deadline::check_for(const std::vector<int>& late_peers) {
  std::vector<int> late, exited;
  for (const int peer : late_peers) {
    late.push_back(members_->world_rank(peer));
    if (members_->has_exited(peer)) exited.push_back(late.back());
  }
  if (!exited.empty() && is_grace_over()) {
    throw OutOfStepError(name_ranks(exited) +
                         " exited without taking part. Every rank of a group must make "
                         "the same calls.");
  }
  if (!late.empty() && has_passed()) {
    throw TimeoutError(timed_out() + " waiting for " + name_ranks(late) +
                           ". Check that every rank makes this call, or raise timeout=.",
                       late);
  }
}

CommunicationError device_timed_out(Clock::duration timeout, const char* task) {
  return CommunicationError("timed out after " + in_seconds(timeout) +
                            " waiting for this rank's device to " + task + ".");
}

void await_device(const IsDone& is_done, Clock::duration timeout, const char* task) {
  for (Backoff backoff; !is_done(); backoff.pause()) {
    if (backoff.waited() >= timeout) throw device_timed_out(timeout, task);
  }
}

bool Deadline::is_grace_over() {
  if (polls_in_grace_++ == 0) grace_began_ = waited();
  return polls_in_grace_ > 100 && waited() - grace_began_ > Duration(500);
}

}  // namespace pytorch_mpi
