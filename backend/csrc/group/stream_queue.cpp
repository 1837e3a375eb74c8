#include "group/stream_queue.hpp"

#include <c10/util/ScopeExit.h>

#include "group/stream_work.hpp"

namespace pytorch_mpi {

bool StreamQueue::takes(const Collective& call) const {
  // A sparse tensor's size is known only once it has come, and a barrier is there to stop the host.
  const c10d::OpType type = call.kind.type;
  if (type == c10d::OpType::_ALLREDUCE_SPARSE || type == c10d::OpType::BARRIER) return false;
  return may_queue_on(call.device) && queue_->can_leave_to_worker();
}

c10::intrusive_ptr<Work> StreamQueue::submit(Collective&& call, Duration timeout,
                                             compat::Intent intent) {
  const auto pass = runtime::require_mpi();
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Workspace> workspace = queue_->workspaces().on(call.device);
  std::shared_ptr<Counters>& counters = counters_[call.device];
  if (!counters) counters = std::make_shared<Counters>(workspace);
  const auto device = queue_->workspaces().open(call.device, false, timeout);
  device->queue_behind_caller();
  keep_memory_for(workspace->main, call.inputs);
  keep_memory_for(workspace->main, call.outputs);

  const Context::Deferral defer = [&](Call part, CopyPlan plan) {
    std::byte* const window = workspace->window(plan.window_bytes);
    const auto copies = std::make_shared<QueuedCopies>(std::move(plan), window, counters);
    queue_->leave_to_worker(call, std::move(part), copies, timeout);
    copies->queue(*device);
  };
  Context context = queue_->deferring_context(defer);
  Staging staging(device);
  // The other ranks have this call, and this one may have half of it.
  auto unless_queued = c10::make_scope_exit([&] { queue_->abort(); });
  call.run(call, context, staging);
  staging.finish();
  unless_queued.release();

  const auto work = c10::make_intrusive<StreamWork>(context.rank(), call.kind,
                                                    std::move(call.outputs), workspace->main);
  // A future that was made later would wait for the group's later calls too.
  intent == compat::Intent::kBlocking ? work->synchronize() : void(work->getFuture());
  return work;
}

void StreamQueue::synchronize() {
  const std::lock_guard lock(mutex_);
  for (const auto& [device, counters] : counters_)
    Event(counters->workspace->main).hold_up(current_stream(device));
}

}  // namespace pytorch_mpi
