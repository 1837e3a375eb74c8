#include "comm/progress.hpp"

#include <pthread.h>

namespace pytorch_mpi {

bool Request::poll(int times, bool will_likely_wait) {
  while (!test() && times-- > 0) progress_->poll(nullptr);
  if (will_likely_wait && !test()) progress_->should_look_in_ = true;
  if (!will_likely_wait || !progress_->will_look_in_) progress_->wake();
  return test();
}

bool Request::wait(std::optional<Duration> limit) {
  Progress& progress = *progress_;
  Progress::Timer timer{*this, limit ? bounded(Duration::zero()) : timeout};
  ++progress.waiters_;
  bool is_cancelled = false;
  for (Backoff backoff; !test() && !progress.options_.gate.is_closed();) {
    progress.has_waiter_polled_.store(true, std::memory_order_relaxed);
    const bool moved = progress.poll(&timer);
    if (test() || (limit && !is_cancelled && backoff.waited() >= *limit)) break;
    backoff.pause(moved);
    if (!is_cancelled && (is_cancelled = backoff.is_interrupted())) cancel(kInterrupted);
  }
  --progress.waiters_;
  progress.wake();
  return test();
}

void Request::wait_in_background() {
  auto pass = std::make_shared<Gate::Pass>(progress_->options_.gate);
  if (test()) return;
  progress_->submit([self = shared_from_this(), pass = std::move(pass)] {
    if (self->test() || self->pass_) return;
    self->pass_ = std::move(*pass);
    self->progress_->wait_in_background(*self);
  });
  progress_->wake();
}

void Request::cancel(const std::string& cause) {
  progress_->submit([self = shared_from_this(), cause] {
    if (!self->test()) self->progress_->cancel(*self, failure(cause));
  });
  progress_->wake();
}

void Progress::submit(std::function<void()> command, Command kind) {
  if (options_.gate.is_closed()) return;  // A forked child may have got the mutex locked.
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  if (kind == Command::kPost) ++unfinished_;
  has_commands_.store(true, std::memory_order_release);
  if (kind != Command::kLazy || unfinished_ > 0)
    has_urgent_commands_.store(true, std::memory_order_release);
}

void Progress::wake() {
  if ((!has_work() && unfinished_ == 0) || options_.gate.is_closed()) return;
  try {
    const std::lock_guard lock(mutex_);
    if (!has_thread_)
      std::thread([self = shared_from_this()] { self->drive_in_background(); }).detach();
    has_thread_ = true;
    wake_thread_.notify_one();
  } catch (const std::system_error&) {
    submit([] { throw CommunicationError(kNoThread); });
    while (has_work() && !options_.gate.is_closed()) poll(nullptr);
  }
}

void Progress::abort() {
  has_failed_ = true;
  submit([] { throw CommunicationError("the group was aborted."); });
  wake();
}

void Progress::close() {
  if (options_.gate.is_closed()) return;
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  wake_thread_.notify_one();
}

void Progress::end(Request& request, std::exception_ptr error, bool is_abandoned) {
  if (current_timer_ && &current_timer_->request == &request) current_timer_.reset();
  request.error_ = std::move(error);
  request.was_abandoned_ = is_abandoned;
  for (const auto& observer : options_.observers) observer->on_end(request);
  if (const auto signal = std::exchange(request.triggers_, {}).end) signal(request);
  request.pass_.release();
  --unfinished_;
  request.has_ended_.store(true, std::memory_order_release);
}

template <typename Action>
void Progress::failing_on_error(Action action) {
  try {
    action();
  } catch (const std::exception&) {
    if (failure_) return;
    failure_ = std::current_exception();
    has_failed_ = true;
    abandon();
  }
}

bool Progress::poll(Timer* waiters_timer) {
  const Gate::Pass pass = options_.gate.enter();
  if (!pass || is_driven_.exchange(true, std::memory_order_acquire)) {
    std::this_thread::yield();  // The driver may be waiting for this very core.
    return false;
  }
  for (const auto& observer : options_.observers) observer->before_poll();
  if (has_commands_) run_commands();
  if (waiters_timer && waiters_timer->request.test()) waiters_timer = nullptr;

  bool moved = false;
  failing_on_error([&] {
    moved = advance();
    Request* const timed = current();
    if (timed && !current_timer_) current_timer_.emplace(Timer{*timed, timed->timeout});
    if (waiters_timer && &waiters_timer->request != timed) apply(*waiters_timer, moved);
    if (current_timer_) apply(*current_timer_, moved);
  });

  const Activity found = activity(waiters_timer ? &waiters_timer->request : current(), moved);
  for (const auto& observer : options_.observers) {
    observer->on_sent(found.sent);
    observer->after_poll(found);
  }
  awaited_bytes_.store(found.piece_bytes, std::memory_order_relaxed);
  state_.store(state(), std::memory_order_release);
  is_driven_.store(false, std::memory_order_release);
  return moved;
}

void Progress::run_commands() {
  state_.store(State::kBusy, std::memory_order_release);  // So that the work is never out of sight.
  {
    const std::lock_guard lock(mutex_);
    commands_.swap(taken_commands_);
    has_commands_.store(false, std::memory_order_release);
    has_urgent_commands_.store(false, std::memory_order_release);
  }
  for (auto& command : taken_commands_) failing_on_error(std::ref(command));
  taken_commands_.clear();
}

// This is the one place where a request's time-out is applied.
void Progress::apply(Timer& timer, bool anything_moved) {
  if (timer.request.test()) return;
  const size_t progress = progress_of(timer.request);
  if (std::exchange(timer.progress, progress) != progress || !timer.deadline)
    timer.deadline.emplace(members_, timer.timeout);
  if (timer.deadline->tick(anything_moved)) check(timer.request, *timer.deadline);
}

// A link stays full if this thread looks a few times for each piece. Small calls cannot afford the
// time that the kernel takes to wake it, and in lockstep the peer would wait for that too.
Clock::duration Progress::nap() const {
  constexpr double kLooksForAPiece = 4, kShortest = 50e-6;
  const Speeds& speeds = options_.channels->topology.speeds;
  const double rate = speeds.outruns_cores ? 0 : speeds.rate;
  const std::chrono::duration<double> time(rate ? awaited_bytes_ / rate / kLooksForAPiece : 0);
  return std::chrono::duration_cast<Clock::duration>(time.count() < kShortest ? 0 * time : time);
}

void Progress::drive_in_background() {
  pthread_setname_np(pthread_self(), thread_name_);
  for (Backoff backoff; !options_.gate.is_closed();) {
    // A waiter can be kept from polling, as by a lock whose holder waits for a later request.
    const bool has_waiter = waiters_ > 0 && has_waiter_polled_.exchange(false);
    if (has_waiter || !has_work()) {
      std::unique_lock lock(mutex_);
      if ((will_look_in_ = should_look_in_.exchange(false))) {
        if (has_waiter || !has_work()) wake_thread_.wait_for(lock, Duration(4));
        will_look_in_ = false;
      } else if (has_waiter ? waiters_ > 0 : !has_work() && unfinished_ > 0) {
        wake_thread_.wait_for(lock, Stopwatch::kLongestNap);
      } else if (!has_work() && unfinished_ == 0) {
        has_thread_ = !is_closed_;
        if (is_closed_) return;
        wake_thread_.wait(lock);
      }
      backoff = {};
      if (waiters_ > 0 || unfinished_ == 0) continue;
    }
    if (options_.prepare_thread) options_.prepare_thread();
    const bool moved = poll(nullptr);
    backoff.pause(moved, nap());
  }
}

}  // namespace pytorch_mpi
