#include "torch/posting.hpp"

#include <c10/util/ScopeExit.h>

#include "torch/process/interrupts.hpp"

namespace pytorch_mpi {
namespace {

static_assert(static_cast<uint8_t>(at::kByte) == PointToPoint::kBytes);

// About two microseconds, within which ranks on one machine that are in step have all sent.
constexpr int kPollsAtOnce = 40;

// Sets the collective's next part, and returns false after the last.
bool next_part(Work& work, Call& part) {
  Operands& operands = *work.operands;
  const TensorCall& call = operands.call;
  const Context context = work.group->context(operands.staging);
  operands.staging.finish();
  if (operands.parts_made == call.parts) {
    if (call.after_parts) call.after_parts(call, context);
    return false;
  }
  part = call.part(call, context, operands.parts_made++);
  part.word_bytes = word_bytes(part.signature.type);
  // A part without a type carries text, which is on the host, or nothing.
  if (part.signature.type != Signature::kNoType) part.device = operands.staging.device().get();
  return true;
}

bool is_short(const TensorCall& call) {
  int64_t elements = 0;
  for (const at::Tensor& input : call.tensors_read()) elements += input.numel();
  return elements <= 1 << 20;
}

void open_device(Work& work, Workspaces& workspaces, Duration timeout) {
  Operands& operands = *work.operands;
  const Settings& settings = work.group->settings;
  if (settings.streams_wait && (work.is_collective() || !operands.call.device.is_cpu()))
    operands.host_driven = host_driven_work().enter();
  operands.staging =
      Staging(workspaces.open(operands.call.device, settings.direct_device_path, timeout));
}

bool may_stream_wait(c10::Device device) {
  if (!device.is_cuda()) return false;
  TORCH_CHECK(cuda_driver::has_counters(),
              "PYTORCH_MPI_DEVICE_WAIT is \"stream\", which needs NVIDIA's driver for CUDA 11.7 or "
              "later. Unset the variable.");
  return host_driven_work().is_empty();
}

const at::Tensor& tensor_of_transfer(const TensorCall& call) {
  return (call.inputs.empty() ? call.outputs : call.inputs)[0];
}

PointToPoint point_to_point(const TensorCall& call, const TransferOptions& options,
                            std::function<Span()> open) {
  const at::Tensor& tensor = tensor_of_transfer(call);
  const uint8_t type = type_code(tensor.scalar_type());
  PointToPoint operation{call.outputs.empty(), options.peer, options.tag,
                         tensor.nbytes(),      type,         bounded(options.timeout),
                         std::move(open)};
  operation.coding.word_bytes = word_bytes(type);
  operation.takes_shorter = options.takes_shorter;
  return operation;
}

}  // namespace

void post_for_host(Work& work, CollectiveOptions options) {
  Group& group = *work.group;
  // Its future would not be completed while a callback keeps the thread, or once Python is exiting.
  const bool is_blocking = CallbackScope::catch_up(&group) || options.is_blocking ||
                           process_exit::interpreter_gate().is_closed();
  const bool is_tried_at_once =
      work.operands->call.is_small && !group.communicator.has_unfinished_collectives();
  const bool will_likely_wait = !compat::kKnowsWhoWaits && is_short(work.operands->call);
  work.operands->failure_is_fatal = options.failure_is_fatal;
  open_device(work, group.collective_workspaces, options.timeout);
  if (!is_blocking && !is_tried_at_once) work.take_snapshot();

  const auto next_call = [&work](Call& part) {
    if (!next_part(work, part)) return false;
    work.group->label(part, work.order);
    return true;
  };
  work.request = group.communicator.post(
      {work.operands->call.kind.name(), bounded(options.timeout), work.order.sequence, next_call,
       std::move(options.prerequisites), /*is_pinned=*/false, options.id},
      work.triggers());
  if (is_blocking) return work.await();
  const int polls = !is_tried_at_once                        ? 0
                    : group.channels->topology.shares_memory ? kPollsAtOnce
                                                             : 1;
  if (!work.request->poll(polls, will_likely_wait) && is_tried_at_once) work.take_snapshot();
}

void post_for_host(Work& work, const TransferOptions& options) {
  Group& group = *work.group;
  Operands& operands = *work.operands;
  // The progress thread is about to call CUDA, so no stream may be waiting for it.
  const bool calls_cuda = group.settings.streams_wait && operands.call.device.is_cuda();
  for (Backoff backoff; calls_cuda && group.mirrors.hold_up_a_stream(); backoff.pause()) {
    if (backoff.is_interrupted()) interrupts::raise_if_noticed();
  }
  open_device(work, group.transfer_workspaces, options.timeout);
  work.take_snapshot();
  // A shorter message leaves the rest of the tensor as it was.
  PointToPoint operation = point_to_point(operands.call, options, [&operands] {
    const TensorCall& call = operands.call;
    return call.outputs.empty() ? operands.staging.read(call.inputs[0])
                                : operands.staging.update(call.outputs[0]);
  });
  operation.close = [&operands] { operands.staging.finish(); };
  operation.device = operands.staging.device();
  work.request = group.communicator.post(std::move(operation), work.triggers());
  work.request->poll(1);
}

bool post_for_stream(Work& work, const CollectiveOptions& options) {
  Group& group = *work.group;
  const TensorCall& call = work.operands->call;
  // What these send depends on what has come, and a barrier is there to stop the host.
  if (call.after_parts || call.kind.type == c10d::OpType::BARRIER) return false;
  if (!may_stream_wait(call.device) || group.communicator.has_failed() ||
      process_exit::interpreter_gate().is_closed())
    return false;

  const std::lock_guard lock(group.stream_mutex);
  const std::shared_ptr<Workspace> workspace = group.collective_workspaces.on(call.device);
  std::shared_ptr<Counters>& counters = group.counters[call.device];
  if (!counters) counters.reset(new Counters{workspace->allocate_pinned(sizeof(Counters::Pinned))});
  const auto device = group.collective_workspaces.open(call.device, false, options.timeout);
  device->queue_behind_caller();
  work.stash.emplace(workspace->main, call.inputs, call.outputs);
  work.operands->staging = Staging(device);

  // The other ranks have this call, and this one may have half of it.
  auto unless_queued = c10::make_scope_exit([&] { group.communicator.abort(); });
  const int rank = group.members().rank();
  for (Call part; next_part(work, part);) {
    CopyPlan plan =
        plan_copies(part, choose(part, rank, group.channels->topology), rank, kWindowBytes);
    const std::shared_ptr<std::byte> window = workspace->window(plan.window_bytes);
    const auto copies = std::make_shared<QueuedCopies>(std::move(plan), window, counters);
    part.device = nullptr;
    part.copies = copies.get();
    auto next_call = [group = work.group, order = work.order,
                      only = std::optional(part)](Call& next) mutable {
      if (!only) return false;
      next = *std::exchange(only, std::nullopt);
      group->label(next, order);
      return true;
    };
    const auto on_end = [group = work.group, copies](const Request& request) {
      if (request.error()) {
        process_exit::record_async_error(group->explain_collective(request, false));
        new auto(group);  // The streams may yet come to its pinned memory.
      }
      copies->release(request.error() != nullptr);
    };
    group.communicator
        .post({call.kind.name(),
               bounded(options.timeout),
               work.order.sequence,
               std::move(next_call),
               {},
               /*is_pinned=*/true,
               options.id},
              {{}, on_end})
        ->poll(0);
    copies->queue(*device);
  }
  unless_queued.release();

  work.end_on(workspace->main);
  // A future that was made later would wait for the group's later calls too.
  options.is_blocking ? work.synchronize() : void(work.getFuture());
  return true;
}

bool post_for_stream(Work& work, const TransferOptions& options) {
  const TensorCall& call = work.operands->call;
  const at::Tensor& tensor = tensor_of_transfer(call);
  // The caller of a receive from any rank asks who has sent it.
  if (options.peer == kAnySource || !is_plain(tensor) || !may_stream_wait(call.device))
    return false;
  const std::shared_ptr<Mirror> mirror = work.group->mirrors.make(tensor);
  if (!mirror) return false;
  const bool is_receive = !call.outputs.empty();
  mirror->queue_download(tensor, is_receive);
  if (is_receive) work.take_snapshot();

  const Span bytes = writable_span_of(mirror->on_host);
  Mirror::Flags& flags = mirror->flags;
  const auto on_end = [&flags, bytes, is_receive](const Request& request) {
    if (request.error()) process_exit::record_async_error(Group::explain_transfer(request));
    if (request.error() && is_receive) spoil(bytes);
    flags.has_ended = 1;
  };
  work.request =
      work.group->communicator.post(point_to_point(call, options, [bytes] { return bytes; }),
                                    {[&flags] { return flags.is_downloaded != 0; }, on_end});
  work.end_on(is_receive ? mirror->workspace->uploads : mirror->workspace->main, mirror);
  work.request->poll(1);
  return true;
}

}  // namespace pytorch_mpi
