#include "torch/process_group.hpp"

#include <torch/csrc/distributed/c10d/debug.h>

#include "torch/pending_calls.hpp"
#include "torch/posting.hpp"
#include "torch/process/interrupts.hpp"

namespace pytorch_mpi {
namespace {

using c10d::OpType;

constexpr CallType kJoined{"mpi:coalesced", OpType::COALESCED};

bool reduces(CallType kind) {
  return kind.type == OpType::ALLREDUCE || kind.type == OpType::REDUCE ||
         kind.type == OpType::REDUCE_SCATTER || kind.type == OpType::_REDUCE_SCATTER_BASE;
}

std::string describe_path(CallType kind, c10::Device device, bool is_direct) {
  const char* path =
      is_direct ? "device memory handed directly to MPI" : "staged through pinned host memory";
  if (kind.type == OpType::BARRIER) path = "after the current stream";
  return c10::str(kind.name(), " on ", device, ": ", device.is_cpu() ? "host memory" : path);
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

ProcessGroup::ProcessGroup(std::shared_ptr<Group> group, Duration timeout)
    : c10d::Backend(group->members().rank(), group->members().size()),
      group_(std::move(group)),
      options_(
          c10::make_intrusive<Options>(settings_.accelerator_as_nccl ? "nccl" : "mpi", timeout)),
      checks_for_nan_(settings_.accelerator_as_nccl &&
                      c10d::getCvarBool({"TORCH_NCCL_NAN_CHECK"}, false)),
      has_fatal_failures_((settings_.cpu_as_nccl || settings_.accelerator_as_nccl) &&
                          has_fatal_failures()),
      compares_calls_(c10d::debug_level() == c10d::DebugLevel::Detail) {
  init();
}

ProcessGroup::~ProcessGroup() {
  if (session.is_forked_child) {
    new auto(group_);  // The threads that used it did not come along, and may have left it locked.
    return;
  }
  group_->communicator.close();
  group_->collective_callbacks->close();
  group_->transfer_callbacks->close();
}

void ProcessGroup::waitForPendingWorks() {
  if (session.is_forked_child) return;
  pending_calls::finish_group(*group_);
  const std::lock_guard lock(group_->stream_mutex);
  for (const auto& [device, counters] : group_->counters)
    Event(group_->collective_workspaces.on(device)->main).hold_up(current_stream(device));
}

// A program that is on its way out with an error must not wait for peers that may never come.
void ProcessGroup::shutdown() {
  if (interrupts::is_handling_exception()) return;
  interrupts::run_without_gil([&] { waitForPendingWorks(); });
}

Handle ProcessGroup::submit(TensorCall&& call, const CallOptions& options) {
  const Duration timeout = options.timeout > Duration::zero() ? options.timeout : options_->timeout;
  const bool as_nccl = acts_as_nccl(call.device);
  CollectiveOptions posting{timeout, options.is_blocking, has_fatal_failures_ && as_nccl,
                            batches_to_follow()};
  check_now(call);
  std::call_once(record_is_named_, [&] {
    group_->record->name = getGroupUid();
    group_->record->description = getGroupDesc();
  });
  posting.id = flight_recorder::add_collective(*group_->record, call, timeout);
  if (compares_calls_) compare_first(call);
  // With MPI and Gloo, a barrier that is left unfinished is a way to signal.
  const bool may_stay_open = options.is_blocking || (call.kind.type == OpType::BARRIER && !as_nccl);
  return post(std::move(call), std::move(posting), may_stay_open);
}

// NCCL runs a batch on the stream of the group's collectives, so programs end one with a barrier.
std::vector<std::shared_ptr<Request>> ProcessGroup::batches_to_follow() {
  std::vector<std::shared_ptr<Request>> requests;
  if (!has_had_batches_ || session.is_forked_child) return requests;
  const Works parts = pending_calls::unfinished_batches(*group_);
  if (parts.empty()) return requests;
  // A stream must wait for the batch too, and the check for NaN reads the tensors now.
  if (settings_.streams_wait || checks_for_nan_) {
    join_parts(parts)->wait(kNoTimeout);
  } else {
    for (const auto& part : parts) requests.push_back(part->request);
  }
  return requests;
}

Handle ProcessGroup::transfer(CallType kind, const Tensors& tensors, std::optional<int> peer,
                              int tag) {
  const Checks check(*this, kind);
  const bool is_send = kind.type == OpType::SEND;
  TensorCall call = is_send ? check.call({only(tensors)}, {}) : check.call({}, {only(tensors)});
  if (peer) check.rank(is_send ? "destination" : "source", *peer);
  check_now(call);
  flight_recorder::note_transfer(kind);
  // With MPI and Gloo, a receive takes a shorter message, and may stay posted for ever.
  const bool is_lenient = !acts_as_nccl(call.device);
  return post(std::move(call),
              TransferOptions{peer.value_or(kAnySource), tag, options_->timeout, is_lenient},
              is_lenient);
}

template <typename PostOptions>
Handle ProcessGroup::post(TensorCall&& call, PostOptions options, bool may_stay_open) {
  const CallType kind = call.kind;
  const c10::Device device = call.device;
  const bool is_direct = settings_.direct_device_path && !reduces(kind);
  auto work = c10::make_intrusive<Work>(group_, std::move(call));
  const bool stream_waits = settings_.streams_wait && !is_direct &&
                            !(compares_calls_ && work->is_collective()) &&
                            post_for_stream(*work, options);
  if (settings_.log)
    group_->log_once(describe_path(kind, device, is_direct) +
                     (stream_waits ? "; the stream waits" : ""));
  if (!stream_waits) post_for_host(*work, std::move(options));
  // A stream has yet to be told of a transfer.
  const bool is_pending = !work->has_succeeded() || (stream_waits && !work->is_collective());
  if (is_pending && !may_stay_open) pending_calls::add(work, device);
  if (!is_coalescing_) return work;
  const std::lock_guard lock(mutex_);
  if (coalescing_) coalescing_->push_back(work);
  return work;
}

// What depends on the process's state, and not only on the arguments.
void ProcessGroup::check_now(const TensorCall& call) const {
  const CallType kind = call.kind;
  if (session.gate.is_closed()) process_exit::require_mpi();
  process_exit::throw_async_error();
  const bool is_direct = settings_.direct_device_path && call.device.is_cuda();
  if (is_direct) cuda_driver::share_context();
  TORCH_CHECK(!cuda_driver::is_capturing(call.device), kind.name(),
              " cannot be captured in a CUDA graph, because the mpi backend sends from the host. "
              "Call it outside the capture, or turn CUDA graphs off.");
  TORCH_CHECK(!is_direct || kind.type == OpType::BARRIER || runtime::supports_cuda(),
              "PYTORCH_MPI_DEVICE_PATH is \"direct\", but this MPI cannot use CUDA memory here. "
              "Unset the variable to send GPU tensors through host memory.");
  const bool only_receives = kind.type == OpType::BROADCAST && call.writes_outputs;
  if (!checks_for_nan_ || !acts_as_nccl(call.device) || only_receives) return;
  for (const at::Tensor& input : call.tensors_read()) {
    const at::Tensor values = input.is_sparse() ? input._values() : input;
    TORCH_CHECK(
        !input.is_floating_point() || !values.isnan().any().item<bool>(), kind.name(),
        ": this rank's input holds a NaN, and TORCH_NCCL_NAN_CHECK is set. Nothing was sent.");
  }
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
  return join_parts(*parts);
}

Handle ProcessGroup::join_handles(const std::vector<Handle>& handles) {
  if (handles.size() == 1 && handles[0]->retrieveOpType() == OpType::COALESCED) return handles[0];
  Works parts;
  for (const Handle& handle : handles) {
    parts.push_back(c10::dynamic_intrusive_pointer_cast<Work>(handle));
    TORCH_CHECK(parts.back(), "Only handles of the mpi backend can be joined.");
  }
  return join_parts(parts);
}

Handle ProcessGroup::join_parts(const Works& parts) {
  Tensors outputs;
  for (const auto& part : parts) {
    for (at::Tensor& output : part->result()) outputs.push_back(std::move(output));
  }
  const auto joined =
      c10::make_intrusive<Work>(group_, TensorCall{kJoined, at::kCPU, {}, std::move(outputs)});
  joined->join(parts);
  // Sends and receives are listed only where they act as NCCL's.
  for (const auto& part : joined->parts) {
    if (!part->is_collective() && pending_calls::mark_as_part_of_batch(*part))
      has_had_batches_ = true;
  }
  return joined;
}

}  // namespace pytorch_mpi
