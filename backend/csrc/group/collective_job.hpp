// A collective in its group's queue, which is also its handle.
#pragma once

#include "devices/snapshot.hpp"
#include "group/collective_queue.hpp"
#include "group/stream_work.hpp"

namespace pytorch_mpi {

class CollectiveQueue::Job final : public Work {
 public:
  Job(std::shared_ptr<CollectiveQueue> queue, Collective&& collective, Duration timeout,
      Gate::Pass mpi_pass = runtime::require_mpi())
      : Work(queue->connection_->members.rank(), collective.kind, collective.tensors_read()),
        mpi_pass(std::move(mpi_pass)),
        call(std::move(collective)),
        host_waits(queue->settings_.streams_wait ? host_waiting_gate().enter() : Gate::Pass()),
        staging(queue->workspaces_.open(call.device, queue->settings_.direct_device_path, timeout)),
        timeout(timeout),
        queue(std::move(queue)) {}

  Tensors result() override { return programs_outputs_ ? *programs_outputs_ : call.outputs; }
  void take_snapshot() {
    programs_outputs_ = call.outputs;
    for (at::Tensor& output : call.outputs) output = snapshot.take(output, /*is_written=*/true);
    for (at::Tensor& input : call.inputs) input = snapshot.take(input, /*is_written=*/false);
  }

  Gate::Pass mpi_pass;  // From the call on, so that a rank does not exit with work undone.
  Collective call;
  Snapshot snapshot;
  Gate::Pass host_waits;
  std::shared_ptr<QueuedCopies> queued_copies;
  Staging staging;
  const Duration timeout;
  const Turn turn = take_turn();
  bool overtakes = overtakes_a_callback(turn);
  const std::shared_ptr<CollectiveQueue> queue;
  bool has_started_early = false;
  std::exception_ptr early_failure;
  int chained_callbacks = 0;
  // The places of callbacks that were added late. Empty once this job's own callbacks have run.
  std::optional<std::vector<c10::intrusive_ptr<Work>>> places{std::in_place};

 private:
  void await(std::optional<Duration> limit) override {
    if (!limit) return queue->run_until_settled(*this);
    proceed_unattended();
    await_passively(*limit);
  }
  void proceed_unattended() override { queue->wake_worker_.notify_one(); }
  void release_inputs() override {
    call.inputs.clear();
    call.run = nullptr;  // It may hold the batches that it had to wait for.
    if (programs_outputs_) call.outputs.clear();
  }

  std::optional<Tensors> programs_outputs_;
};

}  // namespace pytorch_mpi
