#include "group/transfer_pump.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <thread>

namespace pytorch_mpi {

class TransferPump::Handle final : public Work {
 public:
  Handle(std::shared_ptr<TransferPump> pump, OperationKind kind, const at::Tensor& tensor,
         std::shared_ptr<Transfer> transfer, Duration timeout)
      : Work(pump->communicator_->rank(), kind, {tensor}, {tensor}),
        transfer(std::move(transfer)),
        timeout(timeout),
        pump_(std::move(pump)) {}

  using Work::throw_unfinished;

  int sourceRank() const override {
    TORCH_CHECK(!is_send() && transfer->peer != Transfer::kAnySource,
                "Only a receive that has finished knows its source. Call wait() first.");
    return transfer->peer;
  }
  bool is_send() const { return kind_.type == c10d::OpType::SEND; }
  std::exception_ptr explain(std::exception_ptr cause) const {
    return backend_error(c10::str(is_send() ? "send to " : "recv from ",
                                  pump_->name_peer(transfer->peer), " with tag ", transfer->tag),
                         std::move(cause));
  }

  const std::shared_ptr<Transfer> transfer;
  const Duration timeout;

 private:
  void await(std::optional<Duration> limit) override { pump_->drive(*this, limit); }

  const std::shared_ptr<TransferPump> pump_;
};

class TransferPump::TensorTransfer final : public Transfer {
 public:
  TensorTransfer(at::Tensor tensor, bool is_send, int peer, int tag, bool direct)
      : Transfer(peer, tag, tensor.nbytes()),
        tensor_(std::move(tensor)),
        is_send_(is_send),
        staging_(tensor_.device(), direct) {}

  bool is_ready() override { return staging_.is_ready(); }
  // A shorter message leaves the rest of the tensor as it was.
  Span open() override { return is_send_ ? staging_.read(tensor_) : staging_.update(tensor_); }
  void close() override { staging_.finish(); }
  DeviceMemory* device() override { return staging_.device(); }

  // Held until the transfer ends, so that a handle that the program drops loses nothing.
  c10::intrusive_ptr<Work> handle;

 private:
  const at::Tensor tensor_;
  const bool is_send_;
  Staging staging_;
};

TransferPump::TransferPump(std::shared_ptr<Communicator> communicator, Settings settings)
    : communicator_(std::move(communicator)),
      settings_(settings),
      mailbox_(*communicator_, settings.chunk_bytes) {}

c10::intrusive_ptr<Work> TransferPump::post(OperationKind kind, const at::Tensor& tensor, int peer,
                                            int tag, Duration timeout) {
  const auto pass = runtime::require_mpi();
  const bool is_send = kind.type == c10d::OpType::SEND;
  const auto transfer =
      std::make_shared<TensorTransfer>(tensor, is_send, peer, tag, settings_.direct_device_path);
  const auto handle =
      c10::make_intrusive<Handle>(shared_from_this(), kind, tensor, transfer, timeout);
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(handle->explain(failure_));
    if (!std::exchange(has_thread_, true)) {
      std::thread([self = shared_from_this()] { self->pump_in_background(); }).detach();
    }
    transfer->handle = handle;
    is_send ? mailbox_.send(transfer) : mailbox_.receive(transfer);
  }
  poll();
  if (!handle->isCompleted()) wake_thread_.notify_one();
  return handle;
}

void TransferPump::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  wake_thread_.notify_one();
}

bool TransferPump::poll() {
  Transfers ended;
  bool moved = false;
  if (const auto pass = runtime::mpi_gate().enter()) {
    const std::lock_guard lock(mutex_);
    if (failure_) return false;
    try {
      communicator_->throw_if_aborted();
      moved = mailbox_.poll(ended);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      mailbox_.fail_all(failure_, ended);
      keep_forever(shared_from_this());
    }
  }
  publish(std::move(ended));
  return moved;
}

// All are settled before any callback runs, since a callback may wait for another of them.
void TransferPump::publish(Transfers ended) {
  std::vector<c10::intrusive_ptr<Work>> handles;
  for (const auto& transfer : ended) {
    auto handle = std::move(static_cast<TensorTransfer&>(*transfer).handle);
    const std::exception_ptr error = transfer->error;
    handle->settle(error ? static_cast<Handle&>(*handle).explain(error) : nullptr);
    handles.push_back(std::move(handle));
  }
  ended.clear();
  for (auto& handle : handles) Work::publish(std::move(handle));
}

void TransferPump::drive(Handle& handle, std::optional<Duration> limit) {
  ++waiters_;
  const auto done_waiting = c10::make_scope_exit([&] { --waiters_; });
  const Transfer& transfer = *handle.transfer;
  const auto started = Clock::now();
  auto last_moved = started;
  size_t pieces_moved = transfer.pieces_moved;
  Backoff backoff;
  GracePeriod grace;
  while (!handle.isCompleted()) {
    // Other transfers count for the pace of polling, but not against this one's time-out.
    const bool anything_moved = poll();
    if (anything_moved) backoff.reset();
    if (!anything_moved && !backoff.pause()) continue;
    if (handle.isCompleted()) return;

    const auto now = Clock::now();
    if (std::exchange(pieces_moved, transfer.pieces_moved) != transfer.pieces_moved) {
      last_moved = now;
    }
    const auto since = [&](Clock::time_point start) {
      return std::chrono::duration_cast<Duration>(now - start);
    };
    if (limit && since(started) >= *limit) handle.throw_unfinished(*limit);
    if (!limit && since(last_moved) >= bounded(handle.timeout)) {
      give_up(handle, "timed out after " + in_seconds(handle.timeout) +
                          ". Check that the peer makes the matching call, or raise timeout=.");
    } else if (!anything_moved && !transfer.is_matched && peer_has_exited(transfer.peer) &&
               grace.is_over()) {
      give_up(handle, "the peer exited without making the matching call.");
    }
  }
}

// A receive that nothing has matched ends here. Anything else is already known to the peer, and
// stays under way.
void TransferPump::give_up(Handle& handle, const std::string& reason) {
  const auto cause = std::make_exception_ptr(CommunicationError(reason));
  {
    const std::lock_guard lock(mutex_);
    const bool withdrawn = !failure_ && mailbox_.withdraw(*handle.transfer);
    if (!withdrawn) std::rethrow_exception(handle.explain(cause));
  }
  handle.transfer->error = cause;
  publish({handle.transfer});
}

bool TransferPump::peer_has_exited(int peer) const {
  const auto pass = runtime::require_mpi();
  const auto has_exited = [&](int rank) {
    return runtime::has_exited(communicator_->world_rank(rank));
  };
  if (peer != Transfer::kAnySource) return has_exited(peer);
  for (int other = 0; other < communicator_->size(); ++other) {
    if (other != communicator_->rank() && !has_exited(other)) return false;
  }
  return communicator_->size() > 1;
}

std::string TransferPump::name_peer(int peer) const {
  return peer == Transfer::kAnySource ? "any rank" : name_ranks({communicator_->world_rank(peer)});
}

void TransferPump::pump_in_background() {
  pthread_setname_np(pthread_self(), "mpi transfers");
  for (Backoff backoff; !runtime::mpi_gate().is_closed();) {
    if (waiters_ > 0) {
      std::this_thread::sleep_for(Duration(1));
      continue;
    }
    if (std::unique_lock lock(mutex_); failure_ || mailbox_.is_idle()) {
      if (closed_) return;
      wake_thread_.wait(lock);
      backoff.reset();
      continue;
    }
    if (poll()) {
      backoff.reset();
    } else {
      backoff.pause();
    }
  }
}

}  // namespace pytorch_mpi
