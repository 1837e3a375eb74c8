// The loop that advances a queue's requests and applies their time-outs.
//
// A thread that waits for a request drives the loop. While none does, the queue's *progress thread*
// does. One thread polls at a time, and only that *driver* touches the queue. All others leave it
// *commands*, so that posting never waits for a poll.
#pragma once

#include <condition_variable>
#include <mutex>

#include "comm/channels.hpp"
#include "comm/observer.hpp"
#include "core/base/call.hpp"

namespace pytorch_mpi {

struct QueueOptions {
  std::shared_ptr<Channels> channels;
  Gate& gate;  // Of the transports. Nothing is polled once it has closed.
  TypeNamer name_type;
  std::vector<std::shared_ptr<Observer>> observers{};
  void (*prepare_thread)() = nullptr;  // The progress thread calls it before each poll.
};

class Progress : public std::enable_shared_from_this<Progress> {
 public:
  virtual ~Progress() = default;

  // Call after posting, unless this thread polls or waits at once.
  void wake();
  // Fails every request, now or later.
  void abort();
  bool is_empty() const { return unfinished_ == 0; }
  bool has_failed() const { return has_failed_; }
  // From now on the progress thread ends whenever it has nothing to do.
  void close();

 protected:
  // A queue is *held* if it can go on only after a command.
  enum class State { kEmpty, kHeld, kBusy };

  Progress(QueueOptions options, const char* thread_name)
      : options_(std::move(options)),
        members_(*options_.channels->members),
        thread_name_(thread_name) {}

  // A command may bring a request, or matter only once there is one.
  enum class Command { kPlain, kPost, kLazy };
  void submit(std::function<void()> command, Command kind = Command::kPlain);

  // The short way for a post that cannot fail. Returns false if another thread is driving, or if
  // commands must come first.
  template <typename Post>
  bool try_to_post(Post post) {
    if (has_commands_ || is_driven_.exchange(true, std::memory_order_acquire)) return false;
    ++unfinished_;
    post();
    state_.store(state(), std::memory_order_release);
    is_driven_.store(false, std::memory_order_release);
    return true;
  }

  // The rest is for the driver. Whatever a command or these throw fails the whole queue.
  // Does what needs no waiting, and returns whether anything moved.
  virtual bool advance() = 0;
  // The request whose time-out runs although no thread waits for it, if there is one.
  virtual Request* current() = 0;
  // A number that changes whenever the request gets nearer to its end.
  virtual size_t progress_of(const Request& request) const = 0;
  // Ends the request, or throws, if waiting on is in vain.
  virtual void check(Request& request, Deadline& deadline) = 0;
  virtual void cancel(Request& request, std::exception_ptr error) = 0;
  virtual void wait_in_background(Request& request) = 0;
  // Ends what has started with `failure_`. Later calls of advance() must end the rest.
  virtual void abandon() = 0;
  virtual State state() const = 0;
  virtual Activity activity(const Request* timed, bool moved) = 0;
  // The caller must hold the request.
  void end(Request& request, std::exception_ptr error, bool is_abandoned = false);

  const QueueOptions options_;
  Members& members_;
  std::exception_ptr failure_;

 private:
  friend class Request;

  // The time since a request last got nearer to its end.
  struct Timer {
    Request& request;
    Clock::duration timeout;
    std::optional<Deadline> deadline{};
    size_t progress = 0;
  };

  bool poll(Timer* waiters_timer);
  void run_commands();
  void apply(Timer& timer, bool anything_moved);
  template <typename Action>
  void failing_on_error(Action action);
  bool has_work() const { return state_ == State::kBusy || has_urgent_commands_; }
  Clock::duration nap() const;
  void drive_in_background();

  const char* const thread_name_;
  std::atomic<bool> is_driven_{false};
  std::optional<Timer> current_timer_;                 // The driver's.
  std::vector<std::function<void()>> taken_commands_;  // Likewise.

  std::atomic<State> state_{State::kEmpty};
  std::atomic<bool> has_commands_{false};
  std::atomic<bool> has_urgent_commands_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<long> unfinished_{0};
  std::atomic<size_t> awaited_bytes_{0};  // Of the piece that the latest poll has waited for.
  std::atomic<int> waiters_{0};
  std::atomic<bool> has_waiter_polled_{false};
  std::atomic<bool> should_look_in_{false}, will_look_in_{false};

  std::mutex mutex_;
  std::condition_variable wake_thread_;
  std::vector<std::function<void()>> commands_;
  bool has_thread_ = false;
  bool is_closed_ = false;
};

}  // namespace pytorch_mpi
