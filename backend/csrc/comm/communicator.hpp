// A group's collectives, sends and receives, for any number of threads.
//
// The two kinds have a queue each, because a poll may block inside a device's driver. A send would
// then stop a collective for which that very device is waiting.
#pragma once

#include "comm/collective_queue.hpp"
#include "comm/transfer_queue.hpp"
#include "comm/usage_meter.hpp"

namespace pytorch_mpi {

class Communicator {
 public:
  // The options' observers watch the collectives.
  Communicator(const QueueOptions& options, size_t piece_bytes)
      : collectives_(std::make_shared<CollectiveQueue>(metered(options, options.observers))),
        transfers_(std::make_shared<TransferQueue>(metered(options, {}), piece_bytes)) {}
  Communicator(const Communicator&) = delete;
  ~Communicator() { close(); }

  // Follow these with the request's poll() or wait(), so that a caller who is going to wait wakes
  // no other thread. poll(0) leaves everything to the progress thread.
  [[nodiscard]] std::shared_ptr<Request> post(Collective collective, Triggers triggers = {}) {
    return collectives_->post(std::move(collective), std::move(triggers));
  }
  [[nodiscard]] std::shared_ptr<Request> post(PointToPoint operation, Triggers triggers = {}) {
    return transfers_->post(std::move(operation), std::move(triggers));
  }
  std::unique_ptr<Reservation> reserve(const SequenceNumber& sequence) {
    return std::make_unique<Reservation>(collectives_, sequence);
  }

  bool has_unfinished_collectives() const { return !collectives_->is_empty(); }
  // Whether collectives can no longer run.
  bool has_failed() const { return collectives_->has_failed(); }
  void abort() {
    collectives_->abort();
    transfers_->abort();
  }
  // Its threads end once its requests have. This does not wait for that.
  void close() {
    collectives_->close();
    transfers_->close();
  }

 private:
  static QueueOptions metered(QueueOptions options,
                              std::vector<std::shared_ptr<Observer>> observers) {
    observers.push_back(std::make_shared<UsageMeter>(options.channels->topology));
    options.observers = std::move(observers);
    return options;
  }

  const std::shared_ptr<CollectiveQueue> collectives_;
  const std::shared_ptr<TransferQueue> transfers_;
};

}  // namespace pytorch_mpi
