#include "group/work.hpp"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "group/interrupts.hpp"
#include "group/pending_calls.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

class FinishedWork final : public Work {
 public:
  FinishedWork(int rank, OperationKind kind, Tensors outputs)
      : Work(rank, kind), outputs_(std::move(outputs)) {}

  Tensors result() override { return outputs_; }

 private:
  void await(std::optional<Duration>) override {}

  const Tensors outputs_;
};

class JoinedWork final : public Work {
 public:
  JoinedWork(int rank, std::vector<c10::intrusive_ptr<Work>> parts, Tensors outputs)
      : Work(rank, {"mpi:coalesced", c10d::OpType::COALESCED}, {}),
        parts_(std::move(parts)),
        outputs_(std::move(outputs)) {}

  Tensors result() override { return outputs_; }

  bool isCompleted() override {
    const auto is_completed = [](const auto& part) { return part->isCompleted(); };
    return is_settled() && std::all_of(parts_.begin(), parts_.end(), is_completed);
  }
  void synchronize() override {
    for (const auto& part : parts_) part->synchronize();
    Work::synchronize();
  }
  std::optional<c10::Stream> pending_on() const override {
    // A future has only one stream, so that one is put behind the others.
    std::optional<c10::Stream> first;
    for (const auto& part : parts_) {
      const std::optional<c10::Stream> stream = part->pending_on();
      if (stream) part->getFuture();  // A receive's stream has nothing to do before that.
      if (!first) first = stream;
      if (stream && stream != first) Event(*stream).hold_up(*first);
    }
    return first;
  }

  std::exception_ptr first_error() const {
    for (const auto& part : parts_) {
      if (const std::exception_ptr error = part->exception()) return error;
    }
    return nullptr;
  }

 private:
  void await(std::optional<Duration> limit) override {
    // Also after one has failed, so that none goes on using its tensor.
    for (const auto& part : parts_) {
      if (part->pending_on()) continue;
      if (!part->is_settled()) part->await(limit);
      if (!part->is_settled()) return;  // Interrupted.
      // This thread may have settled it, and be in another part's callback now.
      part->getFuture();
    }
    for (Backoff backoff; !is_settled();) backoff.pause();
  }

  const std::vector<c10::intrusive_ptr<Work>> parts_;
  const Tensors outputs_;
};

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

std::string message_of(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const c10::Error& torch_error) {
    return torch_error.what_without_backtrace();
  } catch (const std::exception& other) {
    return other.what();
  }
}

std::exception_ptr backend_error(const std::string& what, std::exception_ptr cause,
                                 const std::string& findings) {
  const std::string message = c10::str(what, " failed on rank ", runtime::rank(), ": ",
                                       message_of(std::move(cause)), findings);
  return std::make_exception_ptr(
      c10::DistBackendError({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, message));
}

Work::Work(int rank, OperationKind kind, const Tensors& inputs)
    : c10d::Work(rank, kind.type, at::hasCallbacks() ? kind.title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
      kind_(kind) {}

Work::Work(int rank, OperationKind kind)
    : c10d::Work(rank, kind.type), kind_(kind), settled_(true) {
  completed_ = true;
}

Work::~Work() {
  if (future_ && !future_->devices().empty()) reset_on(future_->devices()[0], future_);
}

// c10 calls this in place of the destructor while the list of pending calls has a weak pointer.
// The destructor follows as soon as that is gone.
void Work::release_resources() {
  pending_calls::note_dropped(*this);
}

bool Work::wait(Duration timeout) {
  const auto before_returning = c10::make_scope_exit(runtime::park_if_interpreter_is_gone);
  if (!settled_) {
    // In a forked child, the threads that would finish this are missing.
    if (runtime::is_forked_child()) runtime::require_mpi();
    await(timeout > kNoTimeout ? std::optional(bounded(timeout)) : std::nullopt);
    interrupts::raise_if_noticed();
  }
  // After wait(), the future has its value too, even if another thread is about to give it.
  for (Backoff backoff; has_future_ && !complete_future()->completed();) backoff.pause();
  if (settled_ && has_failed_ && group) group->has_told_of_failure = true;
  if (!has_succeeded()) return c10d::Work::wait(kNoTimeout);
  synchronize();
  return true;
}

void Work::synchronize() {
  if (!has_succeeded()) return interrupts::run_without_gil([&] { wait(kNoTimeout); });
  // A sparse result is new memory from our stream, which could reuse it while the caller's reads
  // it.
  if (kind_.type == c10d::OpType::_ALLREDUCE_SPARSE) {
    const at::Tensor sum = result()[0];
    if (!sum.is_cpu())
      keep_memory_for(current_stream(sum.device()), {sum._indices(), sum._values()});
  }
  c10d::Work::synchronize();
}

c10::intrusive_ptr<Future> Work::getFuture() {
  if (!settled_ && runtime::is_forked_child()) runtime::require_mpi();
  {
    const std::lock_guard lock(future_mutex_);
    if (!future_) {
      std::vector<c10::Device> devices;
      for (const at::Tensor& output : result()) {
        if (!output.is_cpu()) devices.push_back(output.device());
      }
      future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
      has_future_ = true;
    }
  }
  if (!settled_) proceed_unattended();
  return complete_future();
}

c10::intrusive_ptr<Future> Work::complete_future() {
  if (!has_future_) return {};
  std::unique_lock lock(future_mutex_);
  const bool is_reserved = completer_ && completer_ != std::this_thread::get_id();
  if (!settled_ || is_reserved || std::exchange(future_claimed_, true)) return future_;
  lock.unlock();
  if (const std::exception_ptr error = exception()) {
    future_->setError(error);
    return future_;
  }
  // The future makes its consumers wait for the current stream.
  c10::OptionalStreamGuard on_stream;
  if (!future_->devices().empty())
    on_stream.reset_stream(pending_on().value_or(idle_stream(future_->devices()[0])));
  Tensors value = result();
  try {
    if (kind_.stacks_outputs) value = {stacked(value)};
  } catch (const c10::Error&) {
    future_->setError(std::current_exception());
    return future_;
  }
  future_->markCompleted(c10::IValue(std::move(value)));
  return future_;
}

void Work::settle(std::exception_ptr error, Completer completer) {
  has_failed_ = error != nullptr;
  finish(std::move(error));
  const std::lock_guard lock(future_mutex_);
  if (future_ && completer == Completer::kThisThread) completer_ = std::this_thread::get_id();
  owes_callbacks = future_.defined();
  settled_.store(true, std::memory_order_release);
}

void Work::run_callbacks() {
  if (!has_future_) return;
  if (const auto pass = runtime::interpreter_gate().enter()) complete_future();
  const std::lock_guard lock(future_mutex_);
  completer_.reset();
}

void Work::retire(c10::intrusive_ptr<Work> work) {
  work->owes_callbacks = false;
  if (const auto pass = runtime::interpreter_gate().enter()) {
    work->release_inputs();
    work.reset();
    return;
  }
  // The program has ended, so nobody else can report this, and its tensors cannot be dropped.
  if (const std::exception_ptr error = work->exception()) runtime::log(message_of(error));
  work.release();
}

void Work::await_passively(Duration limit) {
  Stopwatch stopwatch;
  for (Clock::duration left; (left = limit - stopwatch.tick()) > Duration::zero();) {
    std::unique_lock lock(mutex_);
    const auto nap = std::min<Clock::duration>(left, Stopwatch::kLongestNap);
    if (cv_.wait_for(lock, nap, [&] { return completed_; })) {
      lock.unlock();
      for (Backoff backoff; !settled_;) backoff.pause();
      return;
    }
    lock.unlock();
    if (is_interrupted()) return;
  }
  throw_unfinished(limit);
}

void Work::throw_unfinished(Duration limit) const {
  C10_THROW_ERROR(DistBackendError,
                  c10::str("wait() timed out after ", in_seconds(limit), " on rank ",
                           runtime::rank(), "; its ", kind_.name(), " is still under way."));
}

c10::intrusive_ptr<Work> finished_work(int rank, OperationKind kind, Tensors outputs) {
  return c10::make_intrusive<FinishedWork>(rank, kind, std::move(outputs));
}

c10::intrusive_ptr<Work> join(int rank, std::vector<c10::intrusive_ptr<Work>> parts) {
  Tensors outputs;
  for (const auto& part : parts) {
    for (at::Tensor& output : part->result()) outputs.push_back(std::move(output));
  }
  const auto joined = c10::make_intrusive<JoinedWork>(rank, parts, std::move(outputs));
  // One more than the parts, so that none of them can finish it while callbacks are being added.
  const auto unfinished = std::make_shared<std::atomic<size_t>>(parts.size() + 1);
  const auto count_down = [joined, unfinished] {
    if (--*unfinished > 0) return;
    joined->settle(joined->first_error());
    joined->run_callbacks();
    Work::retire(joined);
  };
  for (const auto& part : parts) {
    // Its future would make a stream wait, while another part may still have to call CUDA.
    if (part->pending_on()) {
      count_down();
    } else {
      part->getFuture()->addCallback([=](Future&) { count_down(); });
    }
  }
  count_down();
  return joined;
}

}  // namespace pytorch_mpi
