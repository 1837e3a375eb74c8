// The handle that PyTorch gets for an operation.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <mutex>
#include <optional>

#include "base/waiting.hpp"
#include "devices/staging.hpp"
#include "torch_compat.hpp"

namespace pytorch_mpi {

using Future = c10::ivalue::Future;

struct OperationKind {
  const char* title;  // As the profiler shows it.
  c10d::OpType type;
  bool stacks_outputs = false;  // Whether its future holds them as one tensor, as NCCL's does.

  const char* name() const { return title + sizeof "mpi:" - 1; }
};

std::string message_of(std::exception_ptr error);
// "<what> failed on rank N: <cause>", as the exception type that PyTorch uses for backends.
std::exception_ptr backend_error(const std::string& what, std::exception_ptr cause,
                                 const std::string& findings = "");

// Shared by a group and its handles, which may outlive it.
struct GroupStatus {
  // A program that has had one error from a group need not look at its other handles.
  std::atomic<bool> has_told_of_failure{false};
  int address = 0;  // No other group of this process ever has the same.
};

class Work : public c10d::Work {
 public:
  Work(int rank, OperationKind kind, const Tensors& inputs);
  ~Work() override;
  void release_resources() override;

  bool isCompleted() override { return settled_; }
  bool wait(Duration timeout) override;
  // As with NCCL, the current stream may use the result after these two.
  void synchronize() override;
  void blockCurrentStream() PYTORCH_MPI_OVERRIDE_IF_PRESENT { synchronize(); }
  Tensors result() override = 0;
  c10::intrusive_ptr<Future> getFuture() override;

  // Who may run the callbacks. Those of collectives have an order to keep.
  enum class Completer { kThisThread, kAnyThread };
  // Records the outcome. It runs no user code. The next two must follow.
  void settle(std::exception_ptr error, Completer completer = Completer::kThisThread);
  // Hold no lock for these, since they can take the GIL.
  void run_callbacks();
  static void retire(c10::intrusive_ptr<Work> work);
  bool has_future() const { return has_future_; }
  bool is_settled() const { return settled_; }
  bool has_succeeded() const { return settled_ && !has_failed_; }
  // Whoever has taken the future gets the error from that.
  bool has_failed_unheard() const {
    return settled_ && has_failed_ && !has_future_ && !group->has_told_of_failure;
  }
  // The stream that may still be making the result when this is settled.
  virtual std::optional<c10::Stream> pending_on() const { return std::nullopt; }

  // Returns once settled, helping if it can. Throws if `limit` passes first.
  virtual void await(std::optional<Duration> limit) = 0;

  std::shared_ptr<GroupStatus> group;       // Set on the handles that the program gets.
  std::atomic<bool> owes_callbacks{false};  // From settle() to retire(), if it has a future.

 protected:
  // It is settled from the start, and the profiler does not see it.
  Work(int rank, OperationKind kind);

  // Called when it appears that no thread is going to help.
  virtual void proceed_unattended() {}
  // Lets go of what only the running operation needed.
  virtual void release_inputs() {}
  // Sleeps until another thread has settled this.
  void await_passively(Duration limit);
  [[noreturn]] void throw_unfinished(Duration limit) const;

  const OperationKind kind_;

 private:
  c10::intrusive_ptr<Future> complete_future();

  std::atomic<bool> settled_{false};
  bool has_failed_ = false;  // Read only once settled.
  std::mutex future_mutex_;
  c10::intrusive_ptr<Future> future_;  // Made on demand: most callers never ask.
  std::atomic<bool> has_future_{false};
  bool future_claimed_ = false;
  // If set, only this thread runs the callbacks, in its own order.
  std::optional<std::thread::id> completer_;
};

// For an operation that has succeeded already.
c10::intrusive_ptr<Work> finished_work(int rank, OperationKind kind, Tensors outputs);

// One handle for all that was started between startCoalescing and endCoalescing.
c10::intrusive_ptr<Work> join(int rank, std::vector<c10::intrusive_ptr<Work>> parts);

}  // namespace pytorch_mpi
