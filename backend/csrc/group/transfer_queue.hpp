// Keeps a group's sends and receives moving, outside the queue of collectives.
#pragma once

#include <condition_variable>
#include <optional>

#include "executor/mailbox.hpp"
#include "group/callback_thread.hpp"
#include "mpi/connection.hpp"

namespace pytorch_mpi {

// For a tensor that a GPU fills and empties by itself. They are called on any thread.
struct TransferHooks {
  IsDone may_begin;
  std::function<void(const std::exception_ptr&)> on_end;  // Before its handle is settled.
};

// A thread that waits for a transfer polls the mailbox. While none does, a progress thread does.
class TransferQueue : public std::enable_shared_from_this<TransferQueue> {
 public:
  TransferQueue(std::shared_ptr<Connection> connection, Settings settings);

  // `timeout` counts from wait(), so a receive may stay posted for as long as the program likes.
  c10::intrusive_ptr<Work> post(OperationKind kind, const at::Tensor& tensor, int peer, int tag,
                                Duration timeout, bool takes_shorter, TransferHooks hooks = {});
  int rank() const { return connection_->members.rank(); }
  void abort() { aborted_ = true; }
  // Lets the progress thread end once nothing is under way.
  void close();

 private:
  class TensorTransfer;
  class Handle;

  template <typename Action>
  void with_mailbox(Action action);
  bool poll();
  void drive(Handle& handle, std::optional<Duration> limit);
  void wake_thread_if_needed();
  std::string name_peer(int peer) const;
  void progress_in_background();

  const std::shared_ptr<Connection> connection_;
  const Settings settings_;
  Workspaces workspaces_;
  std::atomic<int> waiters_{0};
  std::atomic<bool> aborted_{false};

  std::mutex mutex_;
  std::condition_variable wake_thread_;
  Mailbox mailbox_;
  std::exception_ptr failure_;
  std::optional<CallbackThread> callback_thread_;  // Only if streams wait.
  bool has_thread_ = false;
  bool closed_ = false;
};

}  // namespace pytorch_mpi
