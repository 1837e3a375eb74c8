// Runs a group's collectives one at a time, in an order that is the same on every rank.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <thread>

#include "devices/queued_copies.hpp"
#include "group/collective.hpp"
#include "group/turns.hpp"
#include "mpi/connection.hpp"
#include "torch_compat.hpp"

namespace pytorch_mpi {

// A thread that waits for a collective runs it itself if nobody has begun to. The worker thread,
// which starts with the first asynchronous call, runs the rest. A small call that finds the queue
// idle starts at once, and joins the queue only if it has to wait for a peer.
//
// The order is that of the calls. What a future's callback starts comes where it would be if the
// callback had run as soon as it was added.
class CollectiveQueue : public std::enable_shared_from_this<CollectiveQueue> {
 public:
  CollectiveQueue(std::shared_ptr<Connection> connection, Settings settings);

  c10::intrusive_ptr<Work> submit(Collective&& call, Duration timeout, compat::Intent intent);

  // For StreamQueue. These calls have no handle, and a failure of theirs fails the whole process.
  bool can_leave_to_worker();
  Context deferring_context(const Context::Deferral& defer);
  void leave_to_worker(const Collective& whole, Call call, std::shared_ptr<QueuedCopies> copies,
                       Duration timeout);
  Workspaces& workspaces() { return workspaces_; }

  // For a callback on the future that comes `depth` times `then` after `work`'s. If calls were made
  // or other callbacks added since, returns a *place* behind those, and otherwise null. The
  // callback goes on the place's future, which may finish right after `work`'s. Collectives that it
  // starts run at the place.
  static c10::intrusive_ptr<c10d::Work> behind_later_calls(c10d::Work& work, int depth);
  // In a callback that a queue is running, runs the calls that were made before it was added.
  static void catch_up_with_callback();
  void abort() {
    has_failed_ = true;
    executor_.abort();
  }
  // Lets the worker end once the queue is empty. It does not wait, because the caller may be on its
  // way out with an error, and may hold the GIL.
  void close();

 private:
  class Job;

  bool try_at_once(const Collective& call, Duration timeout, std::exception_ptr& failure);
  Context context_for(DeviceMemory* device, Duration timeout, const Turn& turn, bool overtakes);
  void start_worker();
  void catch_up(std::unique_lock<std::mutex>& lock);
  void run_until_settled(Work& work);
  void run_next(std::unique_lock<std::mutex>& lock);
  void give_up(Work& work, const std::string& cause);
  void finish(Job& job, bool may_run_late_callbacks);
  std::exception_ptr execute(Job& job);
  std::string diagnose(const std::exception& error, const Job& job) const;
  void work_in_background();

  const std::shared_ptr<Connection> connection_;
  const Settings settings_;
  const bool compare_calls_;
  Workspaces workspaces_;
  std::atomic<bool> has_failed_{false};

  // These belong to the runner. While there is none, they belong to whoever holds the lock.
  Executor executor_;
  Call early_call_;
  std::exception_ptr first_failure_;
  CallbackNumbers callback_numbers_;
  std::set<std::string> logged_choices_;
  std::atomic<bool> is_executing_{false};

  std::mutex mutex_;
  std::condition_variable wake_worker_;
  std::condition_variable wake_waiters_;
  std::deque<c10::intrusive_ptr<Work>> jobs_;
  const Work* latest_ = nullptr;           // Only for comparing.
  std::optional<std::thread::id> runner_;  // It is running a job, or that job's callbacks.
  std::optional<std::thread::id> worker_;
  // While calls of unknown intent keep coming, the worker looks in by itself.
  Clock::time_point last_unknown_call_;
  bool worker_will_look_in_ = false;
  bool closed_ = false;
};

}  // namespace pytorch_mpi
