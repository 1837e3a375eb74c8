#include "group/collective_queue.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/debug.h>

#include "group/agreement.hpp"
#include "group/collective_job.hpp"
#include "group/diagnosis.hpp"
#include "group/interrupts.hpp"
#include "group/stream_work.hpp"
#include "group/threads.hpp"

namespace pytorch_mpi {
namespace {

// Waking the worker costs more than a small collective, and is wasted on a caller that is about to
// wait. So such a call of unknown intent can be left for this long.
constexpr std::chrono::microseconds kLookInEvery{4000};
constexpr int64_t kMostElementsLeft = 1 << 20;
// A caller that is going to wait has begun to by then.
constexpr std::chrono::microseconds kReturnsToWaitWithin{50};
// About two microseconds, within which ranks on one machine that are in step have all sent.
constexpr int kPollsAtOnce = 200;

thread_local CollectiveQueue* running_queue = nullptr;

bool is_small(const Collective& call) {
  int64_t elements = 0;
  for (const at::Tensor& input : call.tensors_read()) elements += input.numel();
  return elements <= kMostElementsLeft;
}

// A handler that is meant for other errors, such as a lack of memory, must not hide this one.
void fail_as_nccl_does(const char* name, const std::exception& error) {
  if (!dynamic_cast<const OutOfStepError*>(&error)) return;
  runtime::forbid_success(c10::str(
      name, " has failed: ", error.what(),
      "\nAs with NCCL, this process will exit with a non-zero status. If the program recovers "
      "from such errors, set TORCH_NCCL_ASYNC_ERROR_HANDLING=0."));
}

}  // namespace

CollectiveQueue::CollectiveQueue(std::shared_ptr<Connection> connection, Settings settings)
    : connection_(std::move(connection)),
      settings_(settings),
      compare_calls_(c10d::debug_level() == c10d::DebugLevel::Detail),
      executor_(connection_->members, *connection_->for_collectives, name_type) {
  executor_.set_link_rate(connection_->topology.link_rate);
}

c10::intrusive_ptr<Work> CollectiveQueue::submit(Collective&& call, Duration timeout,
                                                 compat::Intent intent) {
  Gate::Pass mpi_pass = runtime::require_mpi();
  std::unique_lock lock(mutex_, std::defer_lock);
  // The profiler's callbacks belong around the whole call, and can take the GIL.
  if (call.as_engine_call && !compare_calls_ && !at::hasCallbacks()) lock.lock();
  const bool starts_early = lock && !runner_ && jobs_.empty() && !first_failure_;
  std::exception_ptr early_failure;
  if (starts_early && try_at_once(call, timeout, early_failure)) {
    lock.unlock();
    flight_recorder::end(call.ticket, true);
    mpi_pass.release();
    runtime::park_if_interpreter_is_gone();
    return finished_work(connection_->members.rank(), call.kind, std::move(call.outputs));
  }
  // If no thread or memory is to be had, the next call must not take up this one's steps.
  auto unless_queued = c10::make_scope_exit([&] {
    if (starts_early) abort();
  });

  const bool may_be_left = intent == compat::Intent::kUnknown && is_small(call);
  auto job =
      c10::make_intrusive<Job>(shared_from_this(), std::move(call), timeout, std::move(mpi_pass));
  if (intent != compat::Intent::kBlocking) job->take_snapshot();
  job->has_started_early = starts_early;
  job->early_failure = std::move(early_failure);
  if (!lock) lock.lock();
  if (runner_ == std::this_thread::get_id()) {
    catch_up(lock);
    for (auto queued = jobs_.rbegin(); queued != jobs_.rend(); ++queued) {
      Job& overtaken = static_cast<Job&>(**queued);
      flight_recorder::overtake(job->call.ticket, overtaken.call.ticket);
      if (overtaken.turn < job->turn) job->overtakes = true;
    }
    jobs_.push_front(job);
    run_next(lock);
    interrupts::raise_if_noticed();
    return job;
  }
  // Once Python is exiting, the worker completes no futures.
  const bool blocking = intent == compat::Intent::kBlocking ||
                        worker_ == std::this_thread::get_id() ||
                        runtime::interpreter_gate().is_closed();
  if (!blocking) start_worker();
  jobs_.push_back(job);
  unless_queued.release();
  latest_ = job.get();
  const bool is_left = may_be_left && worker_will_look_in_;
  if (may_be_left) last_unknown_call_ = Clock::now();
  lock.unlock();

  if (blocking) {
    run_until_settled(*job);
    runtime::park_if_interpreter_is_gone();
    interrupts::raise_if_noticed();
  } else if (!is_left) {
    wake_worker_.notify_one();
  }
  return job;
}

// In the other cases, submit() would run the call on this thread, or raise at once.
bool CollectiveQueue::can_leave_to_worker() {
  if (compare_calls_ || has_failed_ || runtime::interpreter_gate().is_closed()) return false;
  const std::lock_guard lock(mutex_);
  return runner_ != std::this_thread::get_id() && worker_ != std::this_thread::get_id();
}

Context CollectiveQueue::deferring_context(const Context::Deferral& defer) {
  return {connection_->members,
          connection_->topology,
          executor_,
          nullptr,
          {},
          {},
          connection_->all_saturate_float8,
          nullptr,
          &defer};
}

void CollectiveQueue::leave_to_worker(const Collective& whole, Call call,
                                      std::shared_ptr<QueuedCopies> copies, Duration timeout) {
  call.copies = copies.get();
  auto run = [call = std::move(call)](const Collective&, Context& context, Staging&) {
    context.run(call);
  };
  auto job = c10::make_intrusive<Job>(
      shared_from_this(), Collective{whole.kind, at::kCPU, {}, {}, {}, std::move(run)}, timeout);
  job->call.ticket = whole.ticket;
  job->queued_copies = std::move(copies);
  job->host_waits.release();
  const std::lock_guard lock(mutex_);
  start_worker();
  latest_ = job.get();
  jobs_.push_back(std::move(job));
  wake_worker_.notify_one();
}

c10::intrusive_ptr<c10d::Work> CollectiveQueue::behind_later_calls(c10d::Work& work, int depth) {
  Job* job = dynamic_cast<Job*>(&work);
  if (!job) return {};
  CollectiveQueue& queue = *job->queue;
  {
    const std::lock_guard lock(queue.mutex_);
    if (queue.runner_ == std::this_thread::get_id()) return {};
    // A future runs its callbacks depth first, which is the order of adding only along one chain.
    if (queue.latest_ == job && job->chained_callbacks == depth) {
      ++job->chained_callbacks;
      return {};
    }
  }
  // With the same outputs, its future knows their devices.
  Collective nothing{{"mpi:callback", c10d::OpType::UNKNOWN}, at::kCPU, {}, job->result(), {}, {}};
  const auto place = c10::make_intrusive<Job>(job->queue, std::move(nothing), job->timeout);
  place->chained_callbacks = 1;
  const std::lock_guard lock(queue.mutex_);
  if (!job->places) return {};
  job->places->push_back(place);
  queue.jobs_.push_back(place);
  queue.latest_ = place.get();
  queue.wake_worker_.notify_one();
  return place;
}

void CollectiveQueue::catch_up_with_callback() {
  if (!running_queue) return;
  std::unique_lock lock(running_queue->mutex_);
  running_queue->catch_up(lock);
  lock.unlock();
  interrupts::raise_if_noticed();
}

void CollectiveQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  wake_worker_.notify_one();
}

// Returns whether the call has finished. It takes no GIL and never sleeps, so the lock may be held.
bool CollectiveQueue::try_at_once(const Collective& call, Duration timeout,
                                  std::exception_ptr& failure) {
  try {
    const Turn turn = take_turn();
    const Context context = context_for(nullptr, timeout, turn, overtakes_a_callback(turn));
    early_call_ = call.as_engine_call(call, context);
    context.start(early_call_);
    for (int polls = context.topology.shares_memory ? kPollsAtOnce : 1; polls > 0; --polls) {
      while (executor_.step()) {
      }
      if (executor_.is_finished()) return true;
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  return false;
}

Context CollectiveQueue::context_for(DeviceMemory* device, Duration timeout, const Turn& turn,
                                     bool overtakes) {
  const MpiMembers& members = connection_->members;
  return {members,
          connection_->topology,
          executor_,
          device,
          timeout,
          {callback_numbers_.next(turn, members.address(members.rank())), overtakes},
          connection_->all_saturate_float8,
          settings_.log ? &logged_choices_ : nullptr};
}

void CollectiveQueue::start_worker() {
  if (worker_) return;
  worker_ = start_thread(settings_, [self = shared_from_this()] { self->work_in_background(); });
}

void CollectiveQueue::catch_up(std::unique_lock<std::mutex>& lock) {
  while (!jobs_.empty() && static_cast<Job&>(*jobs_.front()).turn < turn_of_running_callback) {
    run_next(lock);
    lock.lock();
  }
}

void CollectiveQueue::run_until_settled(Work& work) {
  for (Stopwatch behind_callback; !work.isCompleted();) {
    std::unique_lock lock(mutex_);
    if (work.isCompleted()) return;
    // The queue is empty if another waiter is giving this work up.
    if (!jobs_.empty() && (!runner_ || runner_ == std::this_thread::get_id())) {
      run_next(lock);
      continue;
    }
    const bool is_quiet =
        wake_waiters_.wait_for(lock, Stopwatch::kLongestNap) == std::cv_status::timeout;
    lock.unlock();
    if (!is_quiet || is_executing_) behind_callback = {};
    const Duration timeout = bounded(static_cast<Job&>(work).timeout);
    if (is_quiet && is_interrupted()) {
      give_up(work, "it was interrupted.");
    } else if (behind_callback.tick() >= timeout) {
      give_up(work, "timed out after " + in_seconds(timeout) +
                        " waiting for a future's callback to return. The group's later calls run "
                        "only then, so a callback must not wait for them.");
    }
  }
}

// The runner has to stop too: it may be using the tensors, and the group is out of step.
void CollectiveQueue::give_up(Work& work, const std::string& cause) {
  abort();
  std::unique_lock lock(mutex_);
  const auto unstarted =
      std::find_if(jobs_.begin(), jobs_.end(), [&](const auto& job) { return job.get() == &work; });
  if (unstarted == jobs_.end()) return;
  jobs_.erase(unstarted);  // The caller still holds it.
  lock.unlock();
  Job& job = static_cast<Job&>(work);
  job.snapshot.release();
  job.settle(
      backend_error(job.call.kind.name(), std::make_exception_ptr(CommunicationError(cause))));
  job.mpi_pass.release();
  job.run_callbacks();
  job.owes_callbacks = false;
  job.host_waits.release();
}

void CollectiveQueue::work_in_background() {
  pthread_setname_np(pthread_self(), "mpi collectives");
  std::unique_lock lock(mutex_);
  while (!(closed_ && jobs_.empty())) {
    if (!runner_ && !jobs_.empty()) {
      run_next(lock);
      lock.lock();
    } else if (Clock::now() - last_unknown_call_ < kLookInEvery) {
      worker_will_look_in_ = true;
      while (wake_worker_.wait_for(lock, kLookInEvery) == std::cv_status::timeout &&
             jobs_.size() <= 1 && Clock::now() - last_unknown_call_ < kReturnsToWaitWithin) {
      }
      worker_will_look_in_ = false;
    } else {
      wake_worker_.wait(lock);
    }
  }
}

// Returns with `lock` released.
void CollectiveQueue::run_next(std::unique_lock<std::mutex>& lock) {
  c10::intrusive_ptr<Work> work = std::move(jobs_.front());
  jobs_.pop_front();
  const auto outer_runner = std::exchange(runner_, std::this_thread::get_id());
  lock.unlock();

  Job& job = static_cast<Job&>(*work);
  CollectiveQueue* const outer_queue = std::exchange(running_queue, this);
  Turn outer_turn = std::exchange(turn_of_running_callback, {});
  if (!job.isCompleted()) finish(job, !outer_runner);
  turn_of_running_callback = std::move(outer_turn);
  running_queue = outer_queue;

  lock.lock();
  runner_ = outer_runner;
  const bool worker_has_news = !jobs_.empty() || closed_;
  lock.unlock();
  wake_waiters_.notify_all();
  if (worker_has_news) wake_worker_.notify_one();

  const Gate::Pass while_tensors_are_freed = std::move(job.host_waits);
  Work::retire(std::move(work));
}

// A late callback runs at once, and catches up with its place only when it needs to. But while
// another one is catching up, it must not get in between.
void CollectiveQueue::finish(Job& job, bool may_run_late_callbacks) {
  is_executing_.store(true, std::memory_order_relaxed);
  std::exception_ptr error = execute(job);
  flight_recorder::end(job.call.ticket, !error);
  if (job.queued_copies) {
    if (error) fail_behind_callers_back(error);
    job.queued_copies->release(error != nullptr);
  }
  job.staging = Staging(nullptr);
  job.snapshot.release();
  // If it can, the pass goes before the caller wakes, whose next call may then let a stream wait.
  const bool has_gpu_tensors =
      job.call.device.is_cuda() && job.call.kind.type != c10d::OpType::BARRIER;
  if (job.host_waits && !job.has_future() && !has_gpu_tensors) {
    const bool has_tensors = !job.call.inputs.empty() || !job.call.outputs.empty();
    job.host_waits = has_tensors ? freeing_gate().enter() : Gate::Pass();
  }
  job.settle(std::move(error));
  is_executing_.store(false, std::memory_order_relaxed);
  job.mpi_pass.release();
  if (!job.has_future()) return;
  // Taking the lock puts this after a waiter's last look. It need not wait for the callbacks.
  std::unique_lock lock(mutex_);
  lock.unlock();
  wake_waiters_.notify_all();
  job.run_callbacks();

  lock.lock();
  auto places = *std::exchange(job.places, std::nullopt);
  lock.unlock();
  for (auto& place : places) {
    if (may_run_late_callbacks && !place->isCompleted()) finish(static_cast<Job&>(*place), true);
    Work::retire(std::move(place));
  }
}

std::exception_ptr CollectiveQueue::execute(Job& job) {
  if (!job.call.run) return nullptr;
  const char* name = job.call.kind.name();
  if (first_failure_) {
    return backend_error(c10::str(name, " cannot run in this group, where an earlier call"),
                         first_failure_);
  }
  try {
    if (job.early_failure) std::rethrow_exception(job.early_failure);
    if (job.has_started_early) {
      executor_.finish();
      return nullptr;
    }
    Context context = context_for(job.staging.device().get(), job.timeout, job.turn, job.overtakes);
    if (compare_calls_) {
      if (const auto difference = find_disagreement(context, job.call)) {
        // Every rank stops here, so the group is still in step.
        return backend_error(name, std::make_exception_ptr(CommunicationError(*difference)));
      }
    }
    const auto run = [&] { job.call.run(job.call, context, job.staging); };
    if (context.device) {
      executor_.wait_for_device([&] { return job.staging.is_ready(); }, bounded(job.timeout));
      context.device->with_device(run);
    } else {
      run();
    }
    job.staging.finish();
    return nullptr;
  } catch (const std::exception& error) {
    first_failure_ = std::current_exception();
    has_failed_ = true;
    if (job.call.failure_is_fatal) fail_as_nccl_does(name, error);
    // A device's copy cannot be cancelled, so its memory must never become another tensor's.
    if (job.staging.device()) new std::tuple(job.call.inputs, job.call.outputs, job.staging);
    return backend_error(name, first_failure_, diagnose(error, job));
  }
}

std::string CollectiveQueue::diagnose(const std::exception& error, const Job& job) const {
  if (!dynamic_cast<const OutOfStepError*>(&error)) return "";
  std::string text;
  if (dynamic_cast<const TimeoutError*>(&error))
    text = diagnosis::find_absentees(connection_->members, job.call.ticket.collective);
  return text + diagnosis::write_records();
}

}  // namespace pytorch_mpi
