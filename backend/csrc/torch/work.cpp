#include "torch/work.hpp"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "torch/pending_calls.hpp"
#include "torch/process/interrupts.hpp"

namespace pytorch_mpi {
namespace {

using c10::ivalue::Future;

// Set while a queue's driver lets go of a work.
thread_local bool is_driver = false;

// Dropping tensors can take the GIL, so once the program has ended they are kept for good.
template <typename Holder, typename Action>
void leave_to(CallbackThread& thread, Holder holder, Action before_dropping) {
  thread.run([kept = new Holder(std::move(holder)), before_dropping] {
    const auto pass = process_exit::interpreter_gate().enter();
    before_dropping(*kept, static_cast<bool>(pass));
    if (pass) delete kept;
  });
}

at::Tensor stacked(const Tensors& parts) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<int64_t> shape = parts[0].sizes().vec();
  shape.insert(shape.begin(), parts.size());
  const at::Tensor whole = parts[0].new_empty(shape);
  for (size_t i = 0; i < parts.size(); ++i) whole[i].copy_(parts[i], /*non_blocking=*/true);
  if (!whole.is_cpu()) keep_memory_for(current_stream(whole.device()), parts);
  return whole;
}

}  // namespace

Work::Work(std::shared_ptr<Group> its_group, TensorCall&& call)
    : c10d::Work(its_group->members().rank(), call.kind.type,
                 at::hasCallbacks() ? call.kind.title : nullptr,
                 at::hasCallbacks()
                     ? std::optional(call.inputs.empty() ? call.outputs : call.inputs)
                     : std::nullopt),
      group(std::move(its_group)),
      kind_(call.kind),
      outputs_(opType_ == c10d::OpType::SEND ? call.inputs : call.outputs) {
  operands = std::make_unique<Operands>(std::move(call));
}

Work::~Work() {
  if (is_driver)
    leave_to(callback_thread(),
             std::tuple(std::move(operands), std::move(outputs_), std::move(future_), group),
             [](auto&&...) {});
  if (future_ && !future_->devices().empty()) reset_on(future_->devices()[0], future_);
  // As with NCCL, a transfer happens even if the program drops its handle. But a program that is
  // exiting cannot read what it receives, and must not wait for it.
  const bool is_useless =
      opType_ == c10d::OpType::RECV && process_exit::interpreter_gate().is_closed();
  if (!mirror_ || is_useless || session.gate.is_closed()) return;
  try {
    stream_end();
  } catch (const std::exception&) {
    process_exit::record_async_error(std::current_exception());
  }
}

// c10 calls this in place of the destructor while the list of pending calls has a weak pointer.
// The destructor follows as soon as that is gone.
void Work::release_resources() {
  pending_calls::note_dropped(*this);
}

Triggers Work::triggers() {
  self_ = c10::intrusive_ptr<Work>::reclaim_copy(this);
  IsDone start;
  if (operands->staging.device()) start = [this] { return operands->staging.is_ready(); };
  return {std::move(start), [this](const Request& ended) { on_end(ended); }};
}

void Work::end_on(c10::Stream stream, std::shared_ptr<Mirror> mirror) {
  stream_ = stream;
  mirror_ = std::move(mirror);
  if (!mirror_) {
    stream_end_.emplace(stream);
    operands.reset();
  }
  settle(nullptr);
}

void Work::join(const Works& works) {
  for (const auto& work : works) {
    const bool is_joined = work->opType_ == c10d::OpType::COALESCED;
    for (const auto& part : is_joined ? work->parts : Works{work}) parts.push_back(part);
  }
  operands.reset();
  settle_with_parts();
}

void Work::take_snapshot() {
  c10::SmallVector<at::Tensor, 4> originals;
  const std::lock_guard lock(state_mutex_);
  if (is_settled_) return;
  has_snapshot_ = true;
  for (Tensors* tensors : {&operands->call.outputs, &operands->call.inputs}) {
    for (at::Tensor& tensor : *tensors) {
      at::Tensor alias = operands->snapshot.take(tensor, tensors == &operands->call.outputs);
      originals.push_back(std::exchange(tensor, std::move(alias)));
    }
  }
}

void Work::on_end(const Request& ended) {
  const std::exception_ptr error =
      is_collective() ? group->explain_collective(ended, operands->failure_is_fatal)
                      : Group::explain_transfer(ended);
  // A device's copy cannot be cancelled, so its memory must never become another tensor's.
  const Device* const device = operands->staging.device().get();
  if (ended.was_abandoned() && device && !device->is_idle())
    new auto(std::make_tuple(operands->call, operands->staging));
  operands->staging.leave_device();
  // A collective's callbacks have a hold. Those of a transfer keep this until they have run.
  if (is_collective() || !has_future_) operands->host_driven.release();
  c10::intrusive_ptr<Work> self = std::move(self_);
  settle(error);
  if (!has_future_) {
    // No other thread is needed, unless the program has dropped its handle.
    is_driver = true;
    self.reset();
    is_driver = false;
    return;
  }
  leave_to(callback_thread(), std::move(self), [](const auto& work, bool is_python_running) {
    if (is_python_running) return work->complete_future(), work->drop_operands();
    // The program has ended, so nobody else can report this.
    if (work->has_failed_) log_line(message_of(work->exception()));
    work->owes_callbacks_ = false;
  });
}

void Work::drop_operands() {
  std::unique_lock lock(state_mutex_);
  const std::unique_ptr<Operands> dropped = std::move(operands);
  lock.unlock();
}

void Work::settle(std::exception_ptr error) {
  if (is_settling_.exchange(true)) return;
  has_failed_ = error != nullptr;
  // It only keeps the error, and calls the profiler's hooks, which can take the GIL.
  if (error || recordFunctionEndCallback_) finish(std::move(error));
  const std::lock_guard lock(state_mutex_);
  if (operands && !mirror_) operands->snapshot.release();
  is_settled_.store(true, std::memory_order_release);
}

// Returns whether it is joined, and is settled or about to be, perhaps by another thread.
bool Work::settle_with_parts() {
  if (opType_ != c10d::OpType::COALESCED) return false;
  std::exception_ptr error;
  for (const auto& part : parts) {
    if (!part->is_settled_) return false;
    if (!error) error = part->exception();
  }
  settle(error);
  return true;
}

void Work::await_request(std::optional<Duration> limit) {
  CallbackScope::catch_up();
  const bool has_ended = CallbackThread::while_blocked([&] { return request->wait(limit); });
  if (!has_ended) process_exit::require_mpi();
  process_exit::park_if_interpreter_is_gone();
  try {
    interrupts::raise_if_noticed();
  } catch (...) {
    *group->has_reported_failure = true;  // The interrupt is the call's error.
    throw;
  }
  if (!has_ended) throw_unfinished(*limit);
}

void Work::await(std::optional<Duration> limit) {
  // Also after one has failed, so that none goes on using its tensor.
  for (const auto& part : parts) {
    if (!part->is_settled_) part->await_request(limit);
  }
  while (!is_settled_) {
    if (!settle_with_parts()) await_request(limit);
  }
  // The future then has its value too. Callbacks that keep an order are left to their own thread,
  // where no signal's handler can interrupt them.
  if (!is_collective() && !CallbackScope::is_active()) complete_future();
  if (!has_future_ || session.is_forked_child) return;
  // The failure may be that an earlier callback never returns.
  const Duration patience = has_failed_ ? Duration(1000) : limit.value_or(bounded({}));
  CallbackThread::while_blocked([&] {
    for (Backoff backoff; !future_->completed() && backoff.waited() < patience; backoff.pause()) {
      if (process_exit::interpreter_gate().is_closed()) return;
      if (backoff.is_interrupted()) interrupts::raise_if_noticed();
    }
  });
}

bool Work::wait(Duration timeout) {
  const auto before_returning = c10::make_scope_exit(process_exit::park_if_interpreter_is_gone);
  const auto limit = timeout > kNoTimeout ? std::optional(bounded(timeout)) : std::nullopt;
  await(limit);
  if (has_snapshot_ && !mirror_) drop_operands();
  if (has_failed_) {
    *group->has_reported_failure = true;
    std::rethrow_exception(exception());
  }
  // With a limit the host waits for a stream too, as it does with NCCL.
  for (const auto& part : parts) {
    if (part->stream_) part->wait(timeout);
  }
  if (mirror_ && limit) await_request(limit);
  for (Backoff backoff; stream_ && limit && !isCompleted(); backoff.pause()) {
    if (backoff.is_interrupted()) interrupts::raise_if_noticed();
    if (backoff.waited() >= *limit) throw_unfinished(*limit);
  }
  if (stream_) process_exit::throw_async_error();
  synchronize();
  return true;
}

void Work::synchronize() {
  if (!has_succeeded()) return interrupts::run_without_gil([&] { wait(kNoTimeout); });
  for (const auto& part : parts) part->synchronize();
  if (mirror_) {
    // What the host waits for may have to call CUDA before this can end.
    if (!host_driven_work().is_empty())
      interrupts::run_without_gil([&] { await_request(std::nullopt); });
    mirror_->is_waited_for = true;
  }
  if (stream_) stream_end().hold_up(current_stream(stream_->device()));
  if (stash) stash->note_wait();
  // A sparse result is new memory from our stream, which could reuse it while the caller's reads
  // it.
  if (opType_ == c10d::OpType::_ALLREDUCE_SPARSE && !outputs_[0].is_cpu())
    keep_memory_for(current_stream(outputs_[0].device()),
                    {outputs_[0]._indices(), outputs_[0]._values()});
  c10d::Work::synchronize();
}

bool Work::isCompleted() {
  if (!is_settled_ && !settle_with_parts()) CallbackScope::catch_up();
  if (!is_settled_ || (mirror_ && !request->test())) return false;
  if (!stream_) return std::all_of(parts.begin(), parts.end(), std::mem_fn(&Work::isCompleted));
  const bool has_ended = stream_end().is_reached();
  if (has_ended && stash) stash->release();
  return has_ended;
}

int Work::sourceRank() const {
  const bool is_known =
      opType_ == c10d::OpType::RECV || (opType_ == c10d::OpType::RECVANYSOURCE && has_succeeded());
  TORCH_CHECK(is_known, "Only a receive that has finished knows its source. Call wait() first.");
  return request->peer();
}

const Event& Work::stream_end() {
  if (session.is_forked_child) runtime::require_mpi();
  const std::lock_guard lock(state_mutex_);
  if (stream_end_) return *stream_end_;
  request->wait_in_background();
  for (const at::Tensor& tensor : operands->call.outputs) mirror_->queue_upload(tensor);
  operands->snapshot.release();
  return stream_end_.emplace(*stream_);
}

// A future has only one stream, so that one is put behind those of the other parts.
std::optional<c10::Stream> Work::result_stream() {
  std::optional<c10::Stream> first = stream_;
  if (stream_) stream_end();
  for (const auto& part : parts) {
    if (!part->stream_) continue;
    if (!first) first = part->stream_;
    part->stream_end().hold_up(*first);
  }
  return first;
}

std::vector<c10::Device> Work::devices() const {
  std::vector<c10::Device> devices;
  for (const at::Tensor& output : outputs_) {
    if (!output.is_cpu()) devices.push_back(output.device());
  }
  return devices;
}

c10::intrusive_ptr<Future> Work::getFuture() {
  if (!is_settled_ && session.is_forked_child) runtime::require_mpi();
  std::unique_lock lock(state_mutex_);
  if (future_) return future_;
  future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices());
  const bool is_due = is_settled_;
  if (!is_due && is_collective()) hold_ = std::make_unique<Hold>(group, order.sequence);
  owes_callbacks_ = has_future_ = true;
  lock.unlock();

  for (const auto& part : parts) {
    // A stream's part must not make it wait yet, while another may still have to call CUDA.
    if (part->stream_) continue;
    part->getFuture()->addCallback([self = c10::intrusive_ptr<Work>::reclaim_copy(this)](Future&) {
      if (!self->settle_with_parts()) return;
      while (!self->is_settled_) std::this_thread::yield();
      self->complete_future();
    });
  }
  if (is_due) complete_future();
  return future_;
}

// Whoever comes first does this: the callback thread, or a thread that waits for a transfer.
void Work::complete_future() {
  if (!has_future_) return;
  std::unique_lock lock(state_mutex_);
  if (std::exchange(is_future_claimed_, true)) return;
  const std::unique_ptr<Hold> hold = std::move(hold_);
  lock.unlock();
  const auto afterwards = c10::make_scope_exit([&] { owes_callbacks_ = false; });
  std::optional<CallbackScope> scope;
  if (hold) scope.emplace(order, hold.get());

  c10::OptionalStreamGuard on_stream;
  Tensors value = outputs_;
  try {
    if (has_failed_) std::rethrow_exception(exception());
    // The future makes its consumers wait for the current stream.
    if (!future_->devices().empty())
      on_stream.reset_stream(result_stream().value_or(idle_stream(future_->devices()[0])));
    if (kind_.stacks_outputs) value = {stacked(value)};
  } catch (const std::exception&) {
    return future_->setError(std::current_exception());
  }
  future_->markCompleted(c10::IValue(std::move(value)));
}

void Work::throw_unfinished(Duration limit) const {
  C10_THROW_ERROR(DistBackendError,
                  c10::str("wait() timed out after ", in_seconds(limit), " on rank ", session.rank,
                           "; its ", kind_.name(), " is still under way."));
}

}  // namespace pytorch_mpi
