#include "group/transfer_queue.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "devices/snapshot.hpp"
#include "executor/usage.hpp"
#include "group/context.hpp"
#include "group/diagnosis.hpp"
#include "group/stream_work.hpp"
#include "group/threads.hpp"

namespace pytorch_mpi {

static_assert(static_cast<uint8_t>(at::kByte) == Transfer::kBytes);

class TransferQueue::Handle final : public Work {
 public:
  Handle(std::shared_ptr<TransferQueue> queue, OperationKind kind, const at::Tensor& tensor,
         std::shared_ptr<Transfer> transfer)
      : Work(queue->connection_->members.rank(), kind, {tensor}),
        transfer(std::move(transfer)),
        queue_(std::move(queue)),
        tensor_(tensor) {}

  using Work::throw_unfinished;

  Tensors result() override { return {tensor_}; }
  int sourceRank() const override {
    TORCH_CHECK(!transfer->is_send && transfer->peer != kAnySource,
                "Only a receive that has finished knows its source. Call wait() first.");
    return transfer->peer;
  }
  std::exception_ptr explain(std::exception_ptr cause) const {
    return backend_error(
        c10::str(transfer->is_send ? "send to " : "recv from ", queue_->name_peer(transfer->peer),
                 " with tag ", transfer->tag),
        std::move(cause),
        has_timed_out && transfer->peer != kAnySource
            ? diagnosis::describe_ranks({queue_->connection_->members.world_rank(transfer->peer)})
            : "");
  }

  const std::shared_ptr<Transfer> transfer;
  std::atomic<bool> has_timed_out{false};
  at::Tensor as_at_the_call;  // Once the transfer has ended, until this is retired.

 private:
  void await(std::optional<Duration> limit) override { queue_->drive(*this, limit); }
  void release_inputs() override { as_at_the_call.reset(); }

  const std::shared_ptr<TransferQueue> queue_;
  const at::Tensor tensor_;
};

class TransferQueue::TensorTransfer final : public Transfer {
 public:
  TensorTransfer(const at::Tensor& tensor, bool is_send, int peer, int tag, Duration timeout,
                 std::shared_ptr<Device> device)
      : Transfer(is_send, peer, tag, tensor.nbytes(), type_code(tensor), bounded(timeout)),
        staging_(std::move(device)) {
    tensor_ = snapshot_.take(tensor, !is_send);
  }

  bool is_ready() override {
    awaits_device = !staging_.is_ready() || (hooks.may_begin && !hooks.may_begin());
    return !awaits_device;
  }
  // A shorter message leaves the rest of the tensor as it was.
  Span open() override { return is_send ? staging_.read(tensor_) : staging_.update(tensor_); }
  void close() override { staging_.finish(); }
  std::shared_ptr<DeviceMemory> device() override { return staging_.device(); }

  // The mailbox may hold this a while longer, and dropping a tensor under its lock could deadlock
  // with the GIL.
  at::Tensor give_up_tensor() {
    snapshot_.release();
    return std::move(tensor_);
  }

  // Held until the transfer ends, so that a handle that the program drops loses nothing.
  c10::intrusive_ptr<Work> handle;
  Gate::Pass host_waits;
  TransferHooks hooks;
  std::atomic<bool> awaits_device{false};

 private:
  at::Tensor tensor_;
  Snapshot snapshot_;
  Staging staging_;
};

TransferQueue::TransferQueue(std::shared_ptr<Connection> connection, Settings settings)
    : connection_(std::move(connection)),
      settings_(settings),
      mailbox_(connection_->members, *connection_->for_transfers, settings.chunk_bytes, name_type) {
}

c10::intrusive_ptr<Work> TransferQueue::post(OperationKind kind, const at::Tensor& tensor, int peer,
                                             int tag, Duration timeout, bool takes_shorter,
                                             TransferHooks hooks) {
  const auto pass = runtime::require_mpi();
  const auto transfer = std::make_shared<TensorTransfer>(
      tensor, kind.type == c10d::OpType::SEND, peer, tag, timeout,
      workspaces_.open(tensor.device(), settings_.direct_device_path, timeout));
  if (settings_.streams_wait && transfer->device())
    transfer->host_waits = host_waiting_gate().enter();
  transfer->takes_shorter = takes_shorter;
  transfer->hooks = std::move(hooks);
  const Topology& topology = connection_->topology;
  if (transfer->is_send && topology.layout.are_apart(connection_->members.rank(), peer))
    transfer->coding = {choose_exact_codec(transfer->bytes, topology), word_bytes(transfer->type)};
  const auto handle = c10::make_intrusive<Handle>(shared_from_this(), kind, tensor, transfer);
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(handle->explain(failure_));
    if (settings_.streams_wait && !callback_thread_) callback_thread_.emplace(settings_);
    if (!std::exchange(has_thread_, true)) {
      start_thread(settings_, [self = shared_from_this()] { self->progress_in_background(); });
    }
    transfer->handle = handle;
    mailbox_.post(transfer);
  }
  poll();
  wake_thread_if_needed();
  return handle;
}

void TransferQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  wake_thread_.notify_one();
}

// Then publishes what has ended. All are settled before any callback runs, since a callback may
// wait for another of them.
template <typename Action>
void TransferQueue::with_mailbox(Action action) {
  Transfers ended;
  bool has_failed = false;
  if (const auto pass = runtime::mpi_gate().enter()) {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    try {
      if (aborted_) throw CommunicationError("the group was aborted.");
      action();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      mailbox_.fail_all(failure_);
      has_failed = true;
    }
    ended = mailbox_.take_ended();
  }
  if (ended.empty()) return;
  SettledTransfers settled;
  for (const auto& each : ended) {
    auto& transfer = static_cast<TensorTransfer&>(*each);
    auto handle = std::move(transfer.handle);
    at::Tensor tensor = transfer.give_up_tensor();
    // A device's copy cannot be cancelled, so its memory must never become another tensor's.
    if (has_failed && transfer.device()) new auto(tensor);
    static_cast<Handle&>(*handle).as_at_the_call = std::move(tensor);
    if (transfer.host_waits)
      settled.while_tensors_are_freed.push_back(std::move(transfer.host_waits));
    const auto error =
        transfer.error ? static_cast<Handle&>(*handle).explain(transfer.error) : nullptr;
    if (transfer.hooks.on_end) transfer.hooks.on_end(error);
    // A caller that waits for this one must not be held up by another's callback.
    handle->settle(error, Work::Completer::kAnyThread);
    settled.handles.push_back(std::move(handle));
  }
  ended.clear();
  const bool hands_over = is_progress_thread && callback_thread_;
  hands_over ? callback_thread_->finish(std::move(settled)) : settled.finish();
}

bool TransferQueue::poll() {
  bool moved = false;
  with_mailbox([&] { moved = mailbox_.poll(); });
  return moved;
}

void TransferQueue::drive(Handle& handle, std::optional<Duration> limit) {
  ++waiters_;
  const auto done_waiting = c10::make_scope_exit([&] {
    --waiters_;
    wake_thread_if_needed();
  });
  const auto& transfer = static_cast<const TensorTransfer&>(*handle.transfer);
  // A limit takes the place of the group's time-out.
  Wait wait(connection_->members, limit ? bounded(Duration::zero()) : transfer.timeout);
  Stopwatch stopwatch;
  Meter meter(std::min(transfer.bytes, settings_.chunk_bytes), connection_->topology.link_rate);
  for (size_t bytes_moved = transfer.bytes_moved;;) {
    const bool anything_moved = poll();
    if (handle.isCompleted()) return;
    if (limit && stopwatch.tick() >= *limit) handle.throw_unfinished(*limit);
    // Other transfers count for the pace of polling, but not against this one's time-out.
    if (bytes_moved != transfer.bytes_moved) {
      bytes_moved = transfer.bytes_moved;
      wait.restart();
    }
    anything_moved ? meter.note_movement() : meter.note_lull(transfer.awaits_device);
    if (!wait.pause(anything_moved)) continue;
    runtime::require_mpi();
    handle.has_timed_out = wait.has_timed_out();
    with_mailbox([&] { mailbox_.check(handle.transfer, wait); });
  }
}

void TransferQueue::wake_thread_if_needed() {
  const std::lock_guard lock(mutex_);
  if (!mailbox_.is_idle()) wake_thread_.notify_one();
}

std::string TransferQueue::name_peer(int peer) const {
  return peer == kAnySource ? "any rank" : name_ranks({connection_->members.world_rank(peer)});
}

void TransferQueue::progress_in_background() {
  pthread_setname_np(pthread_self(), "mpi transfers");
  is_progress_thread = true;
  for (Backoff backoff; !runtime::mpi_gate().is_closed();) {
    if (std::unique_lock lock(mutex_); failure_ || mailbox_.is_idle()) {
      if (closed_) return;
      wake_thread_.wait(lock);
      backoff = {};
    } else if (waiters_ > 0) {
      wake_thread_.wait_for(lock, Stopwatch::kLongestNap);
      backoff = {};
    } else {
      lock.unlock();
      if (poll()) backoff.hurry();
      backoff.pause();
    }
  }
}

}  // namespace pytorch_mpi
