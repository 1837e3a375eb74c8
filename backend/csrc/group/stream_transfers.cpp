#include "group/stream_transfers.hpp"

#include <ATen/ATen.h>
#include <pthread.h>

#include "devices/queued_copies.hpp"
#include "devices/snapshot.hpp"
#include "group/interrupts.hpp"
#include "group/stream_work.hpp"

namespace pytorch_mpi {
namespace {

// For all mirrors together.
constexpr size_t kMirrorBytes = 16 << 20;

}  // namespace

struct alignas(256) MirrorFlags {
  cuda_driver::Counter is_downloaded{0};
  cuda_driver::Counter has_ended{0};
  cuda_driver::Counter awaits_upload{0};
};

struct StreamTransfers::Mirror {
  bool is_free() const { return flags.has_ended && flags.is_downloaded && !flags.awaits_upload; }

  const std::shared_ptr<Workspace> workspace;
  MirrorFlags& flags;
  const at::Tensor on_host;  // It owns no memory.
  const size_t start, end;   // Of both, in the pinned memory.
  c10::intrusive_ptr<Work> transfer{};
  std::atomic<bool> is_waited_for{false};
};

class StreamTransfers::Handle final : public Work {
 public:
  Handle(std::shared_ptr<StreamTransfers> owner, OperationKind kind, at::Tensor tensor, int peer,
         std::shared_ptr<Mirror> mirror)
      : Work(owner->queue_->rank(), kind),
        owner_(std::move(owner)),
        tensor_(std::move(tensor)),
        peer_(peer),
        mirror_(std::move(mirror)) {
    if (!is_send()) as_at_the_call_ = snapshot_.take(tensor_, /*is_written=*/true);
  }

  // As with NCCL, the transfer happens even if the program drops its handle.
  ~Handle() override {
    // A program that is exiting cannot read what it receives, and must not wait for it.
    if (runtime::mpi_gate().is_closed() || (!is_send() && runtime::interpreter_gate().is_closed()))
      return;
    try {
      queued();
    } catch (const std::exception&) {
      fail_behind_callers_back(std::current_exception());
    }
  }

  bool isCompleted() override { return mirror_->transfer->isCompleted() && queued().isCompleted(); }
  bool wait(Duration timeout) override { return waited_for(timeout).wait(timeout); }
  void synchronize() override { waited_for(kNoTimeout).synchronize(); }
  c10::intrusive_ptr<Future> getFuture() override { return queued().getFuture(); }
  std::optional<c10::Stream> pending_on() const override { return stream(); }
  Tensors result() override { return {tensor_}; }
  int sourceRank() const override { return peer_; }

 private:
  void await(std::optional<Duration>) override {}
  bool is_send() const { return kind_.type == c10d::OpType::SEND; }
  c10::Stream stream() const {
    return is_send() ? mirror_->workspace->main : mirror_->workspace->uploads;
  }

  Work& waited_for(Duration timeout) {
    // What the host waits for may have to call CUDA before this can end.
    if (timeout > kNoTimeout || !host_waiting_gate().is_empty()) mirror_->transfer->wait(timeout);
    mirror_->is_waited_for = true;
    return queued();
  }

  Work& queued() {
    if (runtime::is_forked_child()) runtime::require_mpi();
    const std::lock_guard lock(owner_->mirrors_mutex_);
    if (queued_) return *queued_;
    owner_->await_in_background(mirror_->transfer);
    if (!is_send()) {
      // It succeeds only after the download, and so after the caller's earlier work.
      cuda_driver::queue_wait(stream(), mirror_->flags.has_ended, 1);
      copy_on(stream(), as_at_the_call_, mirror_->on_host);
      cuda_driver::queue_write(stream(), mirror_->flags.awaits_upload, 0);
      keep_memory_for(stream(), {as_at_the_call_});
      snapshot_.release();
    }
    queued_ = c10::make_intrusive<StreamWork>(rank_, kind_, result(), stream());
    return *queued_;
  }

  const std::shared_ptr<StreamTransfers> owner_;
  const at::Tensor tensor_;
  const int peer_;
  const std::shared_ptr<Mirror> mirror_;
  at::Tensor as_at_the_call_;
  Snapshot snapshot_;
  c10::intrusive_ptr<Work> queued_;
};

// A stream may yet come to a mirror, and nobody would know when it has.
StreamTransfers::~StreamTransfers() {
  const auto is_free = [](const auto& mirror) { return mirror->is_free(); };
  if (!std::all_of(mirrors_.begin(), mirrors_.end(), is_free)) new auto(memory_);
}

c10::intrusive_ptr<Work> StreamTransfers::post(OperationKind kind, const at::Tensor& tensor,
                                               int peer, int tag, Duration timeout,
                                               bool takes_shorter) {
  if (!tensor.is_cuda()) return {};
  const auto pass = runtime::require_mpi();
  std::unique_lock lock(mirrors_mutex_);
  // The caller of a receive from any rank asks who has sent it.
  const bool may_mirror = peer != kAnySource && is_plain(tensor) && may_queue_on(tensor.device());
  const std::shared_ptr<Mirror> mirror = may_mirror ? make_mirror(tensor) : nullptr;
  if (!mirror) {
    lock.unlock();
    finish_those_waited_for();
    return {};
  }
  // A receive downloads too, since a shorter message leaves the rest of the tensor as it was.
  const c10::Stream stream = mirror->workspace->main;
  mirror->flags.awaits_upload = kind.type != c10d::OpType::SEND;
  Event(current_stream(tensor.device())).hold_up(stream);
  copy_on(stream, mirror->on_host, tensor);
  keep_memory_for(stream, {tensor});
  cuda_driver::queue_write(stream, mirror->flags.is_downloaded, 1);
  lock.unlock();

  MirrorFlags& flags = mirror->flags;
  const auto on_end = [&flags, bytes = writable_span_of(mirror->on_host)](const auto& error) {
    if (error) {
      fail_behind_callers_back(error);
      if (flags.awaits_upload) spoil(bytes);
    }
    flags.has_ended = 1;
  };
  mirror->transfer = queue_->post(kind, mirror->on_host, peer, tag, timeout, takes_shorter,
                                  {[&flags] { return flags.is_downloaded != 0; }, on_end});
  return c10::make_intrusive<Handle>(shared_from_this(), kind, tensor, peer, mirror);
}

std::shared_ptr<StreamTransfers::Mirror> StreamTransfers::make_mirror(const at::Tensor& tensor) {
  const auto is_free = [](const auto& mirror) { return mirror->is_free(); };
  mirrors_.erase(std::remove_if(mirrors_.begin(), mirrors_.end(), is_free), mirrors_.end());
  const size_t bytes = (1 + divide_up(tensor.nbytes(), sizeof(MirrorFlags))) * sizeof(MirrorFlags);
  // They are kept in the order of their places, and it takes the first gap that fits.
  size_t start = 0;
  auto next = mirrors_.begin();
  for (; next != mirrors_.end() && (*next)->start < start + bytes; ++next) start = (*next)->end;
  if (start + bytes > kMirrorBytes) return nullptr;

  const std::shared_ptr<Workspace> workspace = workspaces_.on(tensor.device());
  if (!memory_) memory_ = workspace->allocate_pinned(kMirrorBytes);
  MirrorFlags* const flags = new (memory_.get() + start) MirrorFlags;
  const at::Tensor on_host = at::from_blob(flags + 1, tensor.sizes(), tensor.scalar_type());
  return *mirrors_.emplace(next, new Mirror{workspace, *flags, on_host, start, start + bytes});
}

// The thread that moves the messages is about to call CUDA, so no stream may be waiting for it.
void StreamTransfers::finish_those_waited_for() {
  std::unique_lock lock(mirrors_mutex_);
  const auto mirrors = mirrors_;
  lock.unlock();
  for (const auto& mirror : mirrors) {
    for (Backoff backoff; mirror->is_waited_for && !mirror->flags.has_ended; backoff.pause()) {
      if (is_interrupted()) interrupts::raise_if_noticed();
    }
  }
}

void StreamTransfers::await_in_background(c10::intrusive_ptr<Work> transfer) {
  Gate::Pass pass = runtime::require_mpi();  // So that the rank does not exit before it has ended.
  if (transfer->is_settled()) return;
  const std::lock_guard lock(awaited_mutex_);
  awaited_.emplace_back(std::move(transfer), std::move(pass));
  if (awaited_.size() == 1)
    std::thread([self = shared_from_this()] { self->await_each(); }).detach();
}

void StreamTransfers::await_each() {
  pthread_setname_np(pthread_self(), "mpi awaiting");
  is_progress_thread = true;
  for (std::unique_lock lock(awaited_mutex_); !awaited_.empty(); awaited_.pop_front()) {
    Work& transfer = *awaited_.front().first;
    lock.unlock();
    if (!transfer.is_settled()) transfer.await(std::nullopt);
    lock.lock();
  }
}

}  // namespace pytorch_mpi
