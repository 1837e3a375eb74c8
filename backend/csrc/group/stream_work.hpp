// Operations that a GPU's stream waits for, while the host goes on.
#pragma once

#include "group/work.hpp"
#include "mpi/gate.hpp"

namespace pytorch_mpi {

// Passes are held by the operations that the host waits for, until our threads have let go of them.
// Those may yet call CUDA, so no stream may start to wait meanwhile: see queued_copies.hpp.
Gate& host_waiting_gate();
// Entered in its place by a thread that has only to drop a finished call's CPU tensors. That takes
// the GIL, which a caller may hold while it waits for a stream.
Gate& freeing_gate();
bool may_queue_on(c10::Device device);

// The program has gone on with a result that never came, so nothing that it does can be trusted.
void fail_behind_callers_back(const std::exception_ptr& error);
void throw_if_failed_behind_callers_back();

// As with NCCL, it counts as settled once it is queued, and its future is complete.
class StreamWork final : public Work {
 public:
  // The result is there when `stream` has done all that it has been given.
  StreamWork(int rank, OperationKind kind, Tensors outputs, c10::Stream stream);

  bool isCompleted() override { return end_.is_reached(); }
  bool wait(Duration timeout) override;
  void synchronize() override;
  Tensors result() override { return outputs_; }
  std::optional<c10::Stream> pending_on() const override { return stream_; }

 private:
  void await(std::optional<Duration>) override {}

  const Tensors outputs_;
  const c10::Stream stream_;
  const Event end_;
};

}  // namespace pytorch_mpi
