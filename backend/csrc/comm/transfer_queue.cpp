#include "comm/transfer_queue.hpp"

#include "core/schedules/schedule.hpp"

namespace pytorch_mpi {

class TransferQueue::Posted final : public Request, public Transfer {
 public:
  Posted(TransferQueue& queue, PointToPoint&& operation, Triggers&& triggers)
      : Request(queue.shared_from_this(), {{}, std::move(triggers.end)}, operation.timeout, 0),
        Transfer(std::move(operation), std::move(triggers.start)),
        members_(queue.members_) {}

  static std::shared_ptr<Posted> of(Request& request) {
    return std::static_pointer_cast<Posted>(request.shared_from_this());
  }

  int peer() const override { return Transfer::peer; }
  std::string name() const override {
    return (is_send ? "send to " : "recv from ") +
           (peer() == kAnySource ? "any rank" : name_ranks({members_.world_rank(peer())})) +
           " with tag " + std::to_string(tag);
  }

 private:
  const Members& members_;
};

TransferQueue::TransferQueue(QueueOptions options, size_t piece_bytes)
    : Progress(std::move(options), "mpi transfers"),
      piece_bytes_(piece_bytes),
      mailbox_(members_, *options_.channels->for_transfers, piece_bytes, options_.name_type) {}

std::shared_ptr<Request> TransferQueue::post(PointToPoint operation, Triggers triggers) {
  const Topology& topology = options_.channels->topology;
  if (operation.is_send && topology.machine_map.are_apart(members_.rank(), operation.peer))
    operation.coding.codec = choose_exact_codec(operation.bytes, topology);
  auto request = std::make_shared<Posted>(*this, std::move(operation), std::move(triggers));
  submit(
      [this, request] {
        if (!failure_) return mailbox_.post(request);
        request->device.reset();
        end(*request, failure_);
      },
      Command::kPost);
  return request;
}

void TransferQueue::end_those_that_have_ended(bool are_abandoned) {
  for (const Mailbox::Pointer& transfer : mailbox_.take_ended()) {
    transfer->device.reset();  // The request can outlive the time in which a device may be called.
    end(static_cast<Posted&>(*transfer), transfer->error, are_abandoned);
  }
  while (!awaited_.empty() && awaited_.front()->test()) awaited_.pop_front();
}

bool TransferQueue::advance() {
  if (failure_) return false;
  const bool moved = mailbox_.poll();
  end_those_that_have_ended();
  return moved;
}

Request* TransferQueue::current() {
  return awaited_.empty() ? nullptr : awaited_.front().get();
}

// Other transfers count for the pace of polling, but not against this one's time-out.
size_t TransferQueue::progress_of(const Request& request) const {
  return static_cast<const Posted&>(request).bytes_moved;
}

void TransferQueue::check(Request& request, Deadline& deadline) {
  mailbox_.check(Posted::of(request), deadline);
  end_those_that_have_ended();
}

void TransferQueue::cancel(Request& request, std::exception_ptr error) {
  mailbox_.cancel(Posted::of(request), std::move(error));
  end_those_that_have_ended();
}

void TransferQueue::abandon() {
  mailbox_.fail_all(failure_);
  end_those_that_have_ended(true);
}

Activity TransferQueue::activity(const Request* timed, bool moved) {
  const BytesSent sent = std::exchange(mailbox_.sent, {});
  const auto* transfer = static_cast<const Posted*>(timed);
  if (transfer && moved) return {Activity::kMoving, 0, sent};
  if (!transfer || transfer->test() || transfer->awaits_device) return {Activity::kIdle, 0, sent};
  return {Activity::kWaitingForPeers, std::min(transfer->bytes, piece_bytes_), sent};
}

}  // namespace pytorch_mpi
