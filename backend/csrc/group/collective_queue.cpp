#include "group/collective_queue.hpp"

#include <pthread.h>
#include <torch/csrc/distributed/c10d/debug.h>

#include "group/agreement.hpp"
#include "group/interrupts.hpp"

namespace pytorch_mpi {
namespace {

// Waking the worker costs more than a small collective, and is wasted on a caller that is about to
// wait. So such a call of unknown intent can be left for this long.
constexpr std::chrono::microseconds kLookInEvery{4000};
constexpr int64_t kMostElementsLeft = 1 << 20;
// A caller that is going to wait has begun to by then.
constexpr std::chrono::microseconds kReturnsToWaitWithin{50};

bool is_small(const Collective& call) {
  int64_t elements = 0;
  for (const at::Tensor& input : call.inputs) elements += input.numel();
  return elements <= kMostElementsLeft;
}

}  // namespace

class CollectiveQueue::Job final : public Work {
 public:
  Job(std::shared_ptr<CollectiveQueue> queue, Collective collective, Duration timeout)
      : Work(queue->connection_->members.rank(), collective.kind, collective.inputs,
             collective.outputs),
        mpi_pass(runtime::require_mpi()),
        call(std::move(collective)),
        staging(call.device, queue->settings_.direct_device_path),
        timeout(timeout),
        queue(std::move(queue)) {}

  Gate::Pass mpi_pass;  // From the call on, so that a rank does not exit with work undone.
  Collective call;
  Staging staging;
  const Duration timeout;
  const std::shared_ptr<CollectiveQueue> queue;

 private:
  void await(std::optional<Duration> limit) override {
    if (!limit) return queue->run_until_settled(*this);
    proceed_unattended();
    await_passively(*limit);
  }
  void proceed_unattended() override { queue->wake_worker_.notify_one(); }
  void release_inputs() override { call.inputs.clear(); }
};

CollectiveQueue::CollectiveQueue(std::shared_ptr<Connection> connection, Settings settings)
    : connection_(std::move(connection)),
      settings_(settings),
      compare_calls_(c10d::debug_level() == c10d::DebugLevel::Detail),
      executor_(connection_->members, *connection_->for_collectives, name_type) {}

c10::intrusive_ptr<Work> CollectiveQueue::submit(Collective call, Duration timeout,
                                                 compat::Intent intent) {
  const bool may_be_left = intent == compat::Intent::kUnknown && is_small(call);
  c10::intrusive_ptr<Work> job =
      c10::make_intrusive<Job>(shared_from_this(), std::move(call), timeout);
  std::unique_lock lock(mutex_);
  if (runner_ == std::this_thread::get_id()) {
    jobs_.push_front(job);
    run_next(lock);
    interrupts::raise_if_noticed();
    return job;
  }
  // Once Python is exiting, the worker completes no futures.
  const bool blocking = intent == compat::Intent::kBlocking ||
                        worker_ == std::this_thread::get_id() ||
                        runtime::interpreter_gate().is_closed();
  if (!blocking && !worker_) {
    std::thread worker([self = shared_from_this()] { self->work_in_background(); });
    worker_ = worker.get_id();
    worker.detach();
  }
  jobs_.push_back(job);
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

c10::intrusive_ptr<c10d::Work> CollectiveQueue::behind_later_calls(c10d::Work& work) {
  Job* job = dynamic_cast<Job*>(&work);
  if (!job) return {};
  CollectiveQueue& queue = *job->queue;
  {
    const std::lock_guard lock(queue.mutex_);
    const bool is_in_callback = queue.runner_ == std::this_thread::get_id();
    if (is_in_callback || queue.latest_ == job) return {};
  }
  // With the same outputs, its future knows their devices.
  Collective nothing{{"mpi:callback", c10d::OpType::UNKNOWN}, at::kCPU, {}, job->result(), {}, {}};
  return queue.submit(std::move(nothing), job->timeout, compat::Intent::kAsynchronous);
}

void CollectiveQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  wake_worker_.notify_one();
}

void CollectiveQueue::run_until_settled(Work& work) {
  while (!work.isCompleted()) {
    std::unique_lock lock(mutex_);
    if (work.isCompleted()) return;
    if (!runner_ || runner_ == std::this_thread::get_id()) {
      run_next(lock);
    } else if (wake_waiters_.wait_for(lock, Stopwatch::kLongestNap) == std::cv_status::timeout) {
      lock.unlock();
      // The runner has to stop too, or it would go on using the tensors.
      if (is_interrupted()) abort();
    }
  }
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
  job.settle(execute(job));
  job.mpi_pass.release();
  if (job.has_future()) {
    // Taking the lock puts this after a waiter's last look. It need not wait for the callbacks.
    lock.lock();
    lock.unlock();
    wake_waiters_.notify_all();
    job.run_callbacks();
  }

  lock.lock();
  runner_ = outer_runner;
  const bool worker_has_news = !jobs_.empty() || closed_;
  lock.unlock();
  wake_waiters_.notify_all();
  if (worker_has_news) wake_worker_.notify_one();

  Work::retire(std::move(work));
}

std::exception_ptr CollectiveQueue::execute(Job& job) {
  if (!job.call.run) return nullptr;
  const char* name = job.call.kind.name();
  if (first_failure_) {
    return backend_error(c10::str(name, " cannot run in this group, where an earlier call"),
                         first_failure_);
  }
  Context context{connection_->members, connection_->topology, executor_,
                  job.staging.device().get(), job.timeout};
  try {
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
  } catch (const std::exception&) {
    first_failure_ = std::current_exception();
    return backend_error(name, first_failure_);
  }
}

}  // namespace pytorch_mpi
