// One thread that runs the tasks of all streams, each at the end of the time that it should take.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

namespace stand_in {

using Clock = std::chrono::steady_clock;

// Does one thing at a time, for whichever stream.
struct Engine {
  Clock::time_point free_at;
};

struct Task {
  std::function<void()> effect{};
  Clock::duration takes{};
  Engine* engine = nullptr;
  std::function<bool()> may_start{};

  uint64_t number = 0;
  std::optional<Clock::time_point> ends_at{};
};

struct Capture;

struct Stream {
  std::deque<Task> tasks;
  std::atomic<uint64_t> queued{0};
  std::atomic<uint64_t> finished{0};
  std::atomic<Capture*> capture{nullptr};
};

// All that a stream had been given at some time.
struct Mark {
  const Stream* stream = nullptr;
  uint64_t tasks = 0;
  Capture* capture = nullptr;

  bool is_passed() const { return !stream || stream->finished >= tasks; }
};

inline Mark end_of(const Stream& stream) {
  return {&stream, stream.queued, stream.capture};
}

class Scheduler {
 public:
  // Tasks then run in the order in which they came, as if all streams had one hardware queue.
  std::atomic<bool> has_one_queue{false};
  // Tasks then end at once, with no effect.
  std::atomic<bool> is_halted{false};

  void add(Stream& stream, Task task) {
    const std::lock_guard lock(mutex_);
    if (added_ == 0) std::thread(&Scheduler::run, this).detach();
    task.number = added_++;
    if (stream.tasks.empty()) busy_.push_back(&stream);
    stream.tasks.push_back(std::move(task));
    ++stream.queued;
    has_work_.notify_one();
  }

  void wait_for(Mark mark) {
    std::unique_lock lock(mutex_);
    has_finished_.wait(lock, [&] { return mark.is_passed(); });
  }
  void wait_until_at_most(uint64_t tasks) {
    std::unique_lock lock(mutex_);
    has_finished_.wait(lock, [&] { return added_ - finished_ <= tasks; });
  }

 private:
  // Nothing tells a GPU that the host has written a counter.
  static constexpr std::chrono::microseconds kPollEvery{200};

  void run() {
    for (std::unique_lock lock(mutex_);;) {
      Clock::time_point look_again = Clock::now() + std::chrono::hours(1);
      Stream* const stream = find_due(look_again);
      if (!stream) {
        has_work_.wait_until(lock, look_again);
        continue;
      }
      std::function<void()> effect = std::move(stream->tasks.front().effect);
      lock.unlock();
      if (effect && !is_halted) effect();
      effect = nullptr;
      lock.lock();
      stream->tasks.pop_front();
      if (stream->tasks.empty()) busy_.remove(stream);
      ++stream->finished;
      ++finished_;
      has_finished_.notify_all();
    }
  }

  // Also starts the tasks that can start.
  Stream* find_due(Clock::time_point& look_again) {
    const Clock::time_point now = Clock::now();
    busy_.sort([](Stream* one, Stream* other) {
      return one->tasks.front().number < other->tasks.front().number;
    });
    for (Stream* stream : busy_) {
      if (is_halted) return stream;
      Task& task = stream->tasks.front();
      if (!task.ends_at && (!task.may_start || task.may_start())) {
        task.ends_at = std::max(now, task.engine ? task.engine->free_at : now) + task.takes;
        if (task.engine) task.engine->free_at = *task.ends_at;
      }
      if (task.ends_at && *task.ends_at <= now) return stream;
      look_again = std::min(look_again, task.ends_at.value_or(now + kPollEvery));
      if (has_one_queue) break;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_finished_;
  std::list<Stream*> busy_;
  uint64_t added_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace stand_in
