// The handle that PyTorch gets for a call.
//
// It is *settled* once the host has no more to wait for. That is when its request has ended, when
// all its parts are settled, or at once if a stream waits in the host's stead.
#pragma once

#include "torch/compat.hpp"
#include "torch/devices/snapshot.hpp"
#include "torch/devices/stash.hpp"
#include "torch/group.hpp"

namespace pytorch_mpi {

class Work;
using Works = std::vector<c10::intrusive_ptr<Work>>;

// What a call needs until it has ended.
struct Operands {
  explicit Operands(TensorCall&& call) : call(std::move(call)) {}

  TensorCall call;
  Snapshot snapshot;
  Staging staging{nullptr};
  size_t parts_made = 0;
  Gate::Pass host_driven;
  bool failure_is_fatal = false;  // Whether the process must fail if the ranks fall out of step.
};

class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Group> group, TensorCall&& call);
  ~Work() override;
  void release_resources() override;

  bool isCompleted() override;
  bool wait(Duration timeout) override;
  // As with NCCL, the current stream may use the result after these two.
  void synchronize() override;
  void blockCurrentStream() PYTORCH_MPI_OVERRIDE_IF_PRESENT { synchronize(); }
  Tensors result() override { return outputs_; }
  int sourceRank() const override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  // One of the next three must follow the constructor.
  // The result is there once `request` has ended, which must have been posted with these triggers.
  Triggers triggers();
  // It is there once `stream` has done all that it has been given, and the mirror's upload.
  void end_on(c10::Stream stream, std::shared_ptr<Mirror> mirror = nullptr);
  void join(const Works& parts);

  // For a call that returns before it has ended.
  void take_snapshot();
  // Returns once settled, and leaves the error for wait().
  void await(std::optional<Duration> limit = std::nullopt);

  bool is_collective() const {
    return !c10d::isP2POp(opType_) && opType_ != c10d::OpType::COALESCED;
  }
  bool has_succeeded() const { return is_settled_ && !has_failed_; }
  // Whoever has taken the future gets the error from that.
  bool has_failed_unheard() const {
    return is_settled_ && has_failed_ && !has_future_ && !*group->has_reported_failure;
  }
  // One of them may have been put off until an earlier one returns.
  bool owes_callbacks() const {
    return owes_callbacks_ || (has_future_ && is_collective() && !callback_thread().is_idle());
  }
  std::vector<c10::Device> devices() const;

  const std::shared_ptr<Group> group;
  const CallOrder order = take_order();
  std::unique_ptr<Operands> operands;
  std::optional<Stash> stash;  // Of a collective that a stream waits for.
  std::shared_ptr<Request> request;
  Works parts;  // None of them has parts.

 private:
  void on_end(const Request& ended);
  void settle(std::exception_ptr error);
  bool settle_with_parts();
  void drop_operands();
  CallbackThread& callback_thread() const {
    return *(is_collective() ? group->collective_callbacks : group->transfer_callbacks);
  }
  void complete_future();
  const Event& stream_end();
  std::optional<c10::Stream> result_stream();
  void await_request(std::optional<Duration> limit);
  [[noreturn]] void throw_unfinished(Duration limit) const;

  const CallType kind_;
  Tensors outputs_;
  // Until the request has ended, so that a handle which the program drops loses nothing.
  c10::intrusive_ptr<Work> self_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<Mirror> mirror_;

  bool has_snapshot_ = false;
  std::atomic<bool> is_settling_{false}, is_settled_{false};
  bool has_failed_ = false;  // Read only once settled.
  std::atomic<bool> has_future_{false};
  std::atomic<bool> owes_callbacks_{false};

  std::mutex state_mutex_;  // No tensor is dropped under it, since that can take the GIL.
  std::optional<Event> stream_end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Made on demand: most callers never ask.
  std::unique_ptr<Hold> hold_;                      // For callbacks that C++ adds to that.
  bool is_future_claimed_ = false;
};

}  // namespace pytorch_mpi
