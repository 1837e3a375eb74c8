#include "group/process_group.hpp"

#include "devices/cuda_driver.hpp"
#include "group/checks.hpp"
#include "group/diagnosis.hpp"
#include "group/interrupts.hpp"
#include "group/pending_calls.hpp"
#include "group/stream_work.hpp"

namespace pytorch_mpi {
namespace {

using c10d::OpType;
using Handle = ProcessGroup::Handle;

// The interface still has the lists that once held one entry for each GPU of a process.
template <typename T>
const T& only(const std::vector<T>& entries) {
  TORCH_CHECK_VALUE(entries.size() == 1,
                    "The mpi backend takes one tensor for each process, but "
                    "got ",
                    entries.size(), ". Start one process for each device.");
  return entries.front();
}

Tensors root_list(const ProcessGroup::TensorLists& lists) {
  return lists.empty() ? Tensors{} : only(lists);
}

bool reduces(OperationKind kind) {
  return kind.type == OpType::ALLREDUCE || kind.type == OpType::REDUCE ||
         kind.type == OpType::REDUCE_SCATTER || kind.type == OpType::_REDUCE_SCATTER_BASE;
}

// Whether NCCL's watchdog would end the process when a collective fails.
bool has_fatal_failures() {
  constexpr int kNoHandling = 0, kCleanUpOnly = 2, kDefault = 3;
  const int handling =
      c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}, kDefault);
  return handling != kNoHandling && handling != kCleanUpOnly &&
         !c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
}

}  // namespace

ProcessGroup::ProcessGroup(const std::shared_ptr<Connection>& connection, Settings settings,
                           Duration timeout)
    : c10d::Backend(connection->members.rank(), connection->members.size()),
      settings_(settings),
      queue_(std::make_shared<CollectiveQueue>(connection, settings)),
      transfers_(std::make_shared<TransferQueue>(connection, settings)),
      stream_queue_(std::make_shared<StreamQueue>(queue_)),
      stream_transfers_(std::make_shared<StreamTransfers>(transfers_)),
      options_(
          c10::make_intrusive<Options>(settings.accelerator_as_nccl ? "nccl" : "mpi", timeout)),
      checks_for_nan_(settings.accelerator_as_nccl &&
                      c10d::getCvarBool({"TORCH_NCCL_NAN_CHECK"}, false)),
      has_fatal_failures_((settings.cpu_as_nccl || settings.accelerator_as_nccl) &&
                          has_fatal_failures()),
      record_(flight_recorder::add_group(connection->members.address(getRank()),
                                         connection->members.world_ranks())) {
  status_->address = connection->members.address(getRank());
  init();
}

ProcessGroup::~ProcessGroup() {
  if (runtime::is_forked_child()) {
    // The threads that used these did not come along, and may have left them locked.
    new std::tuple(queue_, transfers_, stream_queue_, stream_transfers_);
    return;
  }
  queue_->close();
  transfers_->close();
}

void ProcessGroup::waitForPendingWorks() {
  if (runtime::is_forked_child()) return;
  pending_calls::finish_group(*status_);
  stream_queue_->synchronize();
}

// A program that is on its way out with an error must not wait for peers that may never come.
void ProcessGroup::shutdown() {
  if (interrupts::is_handling_exception()) return;
  interrupts::run_without_gil([&] { waitForPendingWorks(); });
}

template <typename CallOptions>
Handle ProcessGroup::submit(Collective&& call, const CallOptions& options) {
  const c10::Device device = call.device;
  check_device(call.kind, device);
  call.failure_is_fatal = has_fatal_failures_ && acts_as_nccl(device);
  if (has_had_batches_) put_behind_batches(call);
  if (checks_for_nan_ && acts_as_nccl(device) && call.sends_inputs)
    Checks(call.kind).no_nan(call.tensors_read());
  const bool stream_waits =
      settings_.streams_wait && !is_direct(call.kind) && stream_queue_->takes(call);
  if (settings_.log) log_path(call.kind, call.device, stream_waits);
  const Duration timeout = options.timeout > Duration::zero() ? options.timeout : options_->timeout;
  std::call_once(record_is_named_, [&] {
    record_->name = getGroupUid();
    record_->description = getGroupDesc();
  });
  call.ticket =
      flight_recorder::begin(record_, call.kind, call.tensors_read(), call.outputs, timeout);
  const compat::Intent intent = compat::intent_of(options);
  // With MPI and Gloo, a barrier that is left unfinished is a way to signal.
  const bool may_stay_open = call.kind.type == OpType::BARRIER && !acts_as_nccl(device);
  auto work = stream_waits ? stream_queue_->submit(std::move(call), timeout, intent)
                           : queue_->submit(std::move(call), timeout, intent);
  const bool is_pending =
      !work->has_succeeded() && intent != compat::Intent::kBlocking && !may_stay_open;
  return track(std::move(work), device, is_pending);
}

// NCCL runs a batch on the stream of the group's collectives, so programs end one with a barrier.
void ProcessGroup::put_behind_batches(Collective& call) {
  auto batches = pending_calls::unfinished_batches(*status_);
  if (batches.empty()) return;
  // The worker must not call CUDA for a stream that waits, and the check reads the tensors now.
  if (settings_.streams_wait || checks_for_nan_) {
    for (const auto& batch : batches) batch->wait(kNoTimeout);
    return;
  }
  call.as_engine_call = nullptr;
  call.run = [batches = std::move(batches), run = std::move(call.run)](
                 const Collective& call, Context& context, Staging& staging) {
    // Unlike wait(), this does not count as having told the program of a failure.
    for (const auto& batch : batches) {
      if (!batch->is_settled()) batch->await(std::nullopt);
      if (!batch->is_settled()) throw CommunicationError("it was interrupted.");
      if (!batch->has_succeeded()) std::rethrow_exception(batch->exception());
    }
    run(call, context, staging);
  };
}

Handle ProcessGroup::transfer(OperationKind kind, const Tensors& tensors, std::optional<int> peer,
                              int tag) {
  const Checks check(kind);
  const bool is_send = kind.type == OpType::SEND;
  const c10::Device device = is_send ? check.tensors(tensors, {}) : check.tensors({}, tensors);
  if (peer) check.rank(is_send ? "destination" : "source", *peer, membership());
  check_device(kind, device);
  const at::Tensor& tensor = only(tensors);
  const bool as_nccl = acts_as_nccl(device);
  if (checks_for_nan_ && as_nccl && is_send) check.no_nan(tensors);
  flight_recorder::note_transfer(kind);
  const int other = peer.value_or(kAnySource);
  const Duration timeout = options_->timeout;
  const bool takes_shorter = !as_nccl;
  c10::intrusive_ptr<Work> work;
  if (settings_.streams_wait && !is_direct(kind))
    work = stream_transfers_->post(kind, tensor, other, tag, timeout, takes_shorter);
  if (settings_.log) log_path(kind, device, /*stream_waits=*/work.defined());
  if (!work) work = transfers_->post(kind, tensor, other, tag, timeout, takes_shorter);
  // With MPI and Gloo, a receive may stay posted across a synchronisation, or for ever.
  return track(std::move(work), device, /*is_pending=*/as_nccl);
}

Handle ProcessGroup::track(c10::intrusive_ptr<Work> work, c10::Device device, bool is_pending) {
  work->group = status_;
  if (is_pending) pending_calls::add(work, device, /*is_batch=*/false);
  if (!is_coalescing_) return work;
  const std::lock_guard lock(mutex_);
  if (coalescing_) coalescing_->push_back(work);
  return work;
}

void ProcessGroup::check_device(OperationKind kind, c10::Device device) const {
  if (settings_.streams_wait) throw_if_failed_behind_callers_back();
  if (!device.is_cuda()) return;
  if (settings_.direct_device_path) diagnosis::share_cuda_context();
  TORCH_CHECK(!cuda_driver::is_capturing(device), kind.name(),
              " cannot be captured in a CUDA graph, because the mpi backend sends from the host. "
              "Call it outside the capture, or turn CUDA graphs off.");
  TORCH_CHECK(
      !settings_.direct_device_path || kind.type == OpType::BARRIER || runtime::supports_cuda(),
      "PYTORCH_MPI_DEVICE_PATH is \"direct\", but this MPI cannot use CUDA memory here. "
      "Unset the variable to send GPU tensors through host memory.");
}

bool ProcessGroup::is_direct(OperationKind kind) const {
  return settings_.direct_device_path && !reduces(kind);
}

void ProcessGroup::log_path(OperationKind kind, c10::Device device, bool stream_waits) {
  const char* path = "staged through pinned host memory";
  if (is_direct(kind)) path = "device memory handed directly to MPI";
  if (device.is_cpu()) path = "host memory";
  if (kind.type == OpType::BARRIER && !device.is_cpu()) path = "after the current stream";
  const std::string line =
      c10::str(kind.name(), " on ", device, ": ", path, stream_waits ? "; the stream waits" : "");
  const std::lock_guard lock(mutex_);
  if (logged_.insert(line).second) runtime::log(line);
}

void ProcessGroup::startCoalescing() {
  const std::lock_guard lock(mutex_);
  if (!coalescing_) coalescing_.emplace();
  is_coalescing_ = true;
}

Handle ProcessGroup::endCoalescing() {
  std::unique_lock lock(mutex_);
  auto parts = std::exchange(coalescing_, std::nullopt);
  is_coalescing_ = false;
  lock.unlock();
  TORCH_CHECK(parts, "endCoalescing was called without startCoalescing.");
  return join_parts(std::move(*parts));
}

Handle ProcessGroup::join_handles(const std::vector<Handle>& handles) {
  if (handles.size() == 1 && handles[0]->retrieveOpType() == OpType::COALESCED) return handles[0];
  std::vector<c10::intrusive_ptr<Work>> parts;
  for (const Handle& handle : handles) {
    parts.push_back(c10::dynamic_intrusive_pointer_cast<Work>(handle));
    TORCH_CHECK(parts.back(), "Only handles of the mpi backend can be joined.");
  }
  return join_parts(std::move(parts));
}

Handle ProcessGroup::join_parts(std::vector<c10::intrusive_ptr<Work>> parts) {
  const auto joined = join(getRank(), parts);
  joined->group = status_;
  const Tensors outputs = joined->result();
  if (outputs.empty() || !acts_as_nccl(outputs[0].device())) return joined;
  const bool is_batch = std::any_of(parts.begin(), parts.end(), [](const auto& part) {
    return c10d::isP2POp(part->retrieveOpType());
  });
  pending_calls::add(joined, outputs[0].device(), is_batch);
  for (const auto& part : parts) pending_calls::remove(*part);
  if (is_batch) has_had_batches_ = true;
  return joined;
}

Handle ProcessGroup::barrier(const c10d::BarrierOptions& options) {
  return submit(collectives::barrier(cuda_driver::device_in_use().value_or(at::kCPU)), options);
}

// A time-out of our barrier names the missing ranks anyway.
void ProcessGroup::monitoredBarrier(const c10d::BarrierOptions& options, bool) {
  barrier(options)->wait();
}

Handle ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Collective call = collectives::broadcast(membership(), only(tensors), options.rootRank);
  call.sends_inputs = getRank() == options.rootRank;
  return submit(std::move(call), options);
}

Handle ProcessGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (only(tensors).is_sparse()) return allreduce_sparse(tensors, options);
  return submit(collectives::all_reduce(tensors, options.reduceOp), options);
}

Handle ProcessGroup::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return submit(collectives::all_reduce_sparse(only(tensors), options.reduceOp), options);
}

Handle ProcessGroup::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  return submit(collectives::all_reduce(tensors, options.reduceOp), options);
}

Handle ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return submit(
      collectives::reduce(membership(), only(tensors), options.reduceOp, options.rootRank),
      options);
}

Handle ProcessGroup::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  Collective call = collectives::all_gather(membership(), only(outputs), only(inputs));
  const auto is_alike = [&](const at::Tensor& part) { return part.is_same_size(call.outputs[0]); };
  call.kind.stacks_outputs =
      acts_as_nccl(call.device) && std::all_of(call.outputs.begin(), call.outputs.end(), is_alike);
  return submit(std::move(call), options);
}

Handle ProcessGroup::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  return submit(collectives::all_gather_lists(membership(), outputs, inputs), options);
}

Handle ProcessGroup::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  return submit(collectives::all_gather_flat(membership(), {output}, {input}), options);
}

Handle ProcessGroup::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  return submit(collectives::all_gather_flat(membership(), outputs, inputs), options);
}

Handle ProcessGroup::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  return submit(
      collectives::gather(membership(), root_list(outputs), only(inputs), options.rootRank),
      options);
}

Handle ProcessGroup::gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::GatherOptions& options) {
  return submit(collectives::gather_flat(membership(), output, input, options.rootRank), options);
}

Handle ProcessGroup::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  return submit(
      collectives::scatter(membership(), only(outputs), root_list(inputs), options.rootRank),
      options);
}

Handle ProcessGroup::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  return submit(
      collectives::reduce_scatter(membership(), only(outputs), only(inputs), options.reduceOp),
      options);
}

Handle ProcessGroup::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  return submit(collectives::reduce_scatter_flat(membership(), {output}, {input}, options.reduceOp),
                options);
}

Handle ProcessGroup::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  return submit(collectives::reduce_scatter_flat(membership(), outputs, inputs, options.reduceOp),
                options);
}

Handle ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  return submit(collectives::all_to_all(membership(), outputs, inputs), options);
}

Handle ProcessGroup::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<int64_t>& output_rows,
                                   std::vector<int64_t>& input_rows,
                                   const c10d::AllToAllOptions& options) {
  return submit(collectives::all_to_all_flat(membership(), output, input, output_rows, input_rows),
                options);
}

Handle ProcessGroup::send(Tensors& tensors, int destination, int tag) {
  return transfer({"mpi:send", OpType::SEND}, tensors, destination, tag);
}

Handle ProcessGroup::recv(Tensors& tensors, int source, int tag) {
  return transfer({"mpi:recv", OpType::RECV}, tensors, source, tag);
}

Handle ProcessGroup::recvAnysource(Tensors& tensors, int tag) {
  return transfer({"mpi:recvAnySource", OpType::RECVANYSOURCE}, tensors, std::nullopt, tag);
}

}  // namespace pytorch_mpi
