// Keeps a group's sends and receives moving, all at the same time.
#pragma once

#include "comm/progress.hpp"
#include "core/executor/mailbox.hpp"

namespace pytorch_mpi {

class TransferQueue final : public Progress {
 public:
  TransferQueue(QueueOptions options, size_t piece_bytes);

  std::shared_ptr<Request> post(PointToPoint operation, Triggers triggers);

 private:
  class Posted;

  void end_those_that_have_ended(bool are_abandoned = false);

  bool advance() override;
  Request* current() override;
  size_t progress_of(const Request& request) const override;
  void check(Request& request, Deadline& deadline) override;
  void cancel(Request& request, std::exception_ptr error) override;
  void wait_in_background(Request& request) override {
    awaited_.push_back(request.shared_from_this());
  }
  void abandon() override;
  State state() const override {
    return failure_ || mailbox_.is_idle() ? State::kEmpty : State::kBusy;
  }
  Activity activity(const Request* timed, bool moved) override;

  const size_t piece_bytes_;
  Mailbox mailbox_;
  // They are timed one after another, as if a thread waited for each in turn.
  std::deque<std::shared_ptr<Request>> awaited_;
};

}  // namespace pytorch_mpi
