// Completes futures and drops tensors for a progress thread.
//
// Both can take the GIL or call CUDA. A caller may hold either while it waits for a stream, and
// that stream may be waiting for the progress thread.
#pragma once

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <condition_variable>
#include <deque>

#include "torch/devices/cuda_driver.hpp"
#include "torch/process/exit.hpp"

namespace pytorch_mpi {

// It runs its tasks one at a time, and starts with the first.
class CallbackThread : public std::enable_shared_from_this<CallbackThread> {
 public:
  void run(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    ++unfinished_;
    tasks_.push_back(std::move(task));
    dispatch();
  }

  bool is_idle() const { return unfinished_ == 0; }

  // From now on the thread ends whenever it has nothing to do. This does not wait for that.
  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    has_news_.notify_all();
  }

  // A callback may wait for a future that a later task completes. So while it waits inside this, a
  // spare thread takes the tasks.
  template <typename Wait>
  static auto while_blocked(Wait wait) {
    CallbackThread* const own = std::exchange(current_, nullptr);
    if (own) own->count_running(-1);
    const auto afterwards = c10::make_scope_exit([own] {
      if ((current_ = own)) own->count_running(+1);
    });
    return wait();
  }

 private:
  bool may_take_task() const { return !tasks_.empty() && running_ == 0; }

  void count_running(int change) {
    const std::lock_guard lock(mutex_);
    running_ += change;
    dispatch();
  }

  void dispatch() try {
    if (!may_take_task()) return;
    if (idle_ > 0) return has_news_.notify_one();
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
    ++idle_;
  } catch (const std::system_error&) {
    process_exit::end_job(1, kNoThread);
  }

  void serve() {
    pthread_setname_np(pthread_self(), "mpi callbacks");
    current_ = this;
    for (std::unique_lock lock(mutex_);; ++idle_, --running_) {
      has_news_.wait(lock, [&] { return may_take_task() || is_closed_ || idle_ > 2; });
      --idle_;
      if (!may_take_task()) return;
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      ++running_;
      lock.unlock();
      cuda_driver::adopt_context();
      std::exchange(task, nullptr)();
      --unfinished_;
      lock.lock();
    }
  }

  static inline thread_local CallbackThread* current_ = nullptr;
  std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable has_news_;
  std::deque<std::function<void()>> tasks_;
  int running_ = 0, idle_ = 0;  // Threads. Those that are blocked count as neither.
  bool is_closed_ = false;
};

}  // namespace pytorch_mpi
