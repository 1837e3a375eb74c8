// PyTorch's interface to the backend.
#pragma once

#include <optional>
#include <set>

#include "group/stream_queue.hpp"
#include "group/stream_transfers.hpp"
#include "torch_compat.hpp"

namespace pytorch_mpi {

class ProcessGroup final : public c10d::Backend {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  ProcessGroup(const std::shared_ptr<Connection>& connection, Settings settings, Duration timeout);
  ~ProcessGroup() override;

  const std::string getBackendName() const override { return "mpi"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return record_->collectives; }
  void setTimeout(Duration timeout) PYTORCH_MPI_OVERRIDE_IF_PRESENT { options_->timeout = timeout; }
  c10::intrusive_ptr<Options> getBackendOptions() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return options_;
  }
  void waitForPendingWorks() override;
  void shutdown() PYTORCH_MPI_OVERRIDE_IF_PRESENT;
  void abort() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    status_->has_told_of_failure = true;
    queue_->abort();
    transfers_->abort();
  }

  Handle barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;

  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  Handle gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) PYTORCH_MPI_OVERRIDE_IF_PRESENT;
  Handle scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override;

  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override;

  Handle send(Tensors& tensors, int destination, int tag) override;
  Handle recv(Tensors& tensors, int source, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;

  // Operations start at once here too; only their handles are joined.
  void startCoalescing() override;
  Handle endCoalescing() override;
  // batch_isend_irecv then returns one handle. Programs for MPI and Gloo expect one for each entry.
  bool supportsCoalescing() const PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return settings_.cpu_as_nccl && settings_.accelerator_as_nccl;
  }
  Handle join_handles(const std::vector<Handle>& handles);
  bool acts_as_nccl(c10::Device device) const {
    return device.is_cpu() ? settings_.cpu_as_nccl : settings_.accelerator_as_nccl;
  }

 private:
  Membership membership() const { return {getRank(), getSize()}; }
  template <typename CallOptions>
  Handle submit(Collective&& call, const CallOptions& options);
  Handle transfer(OperationKind kind, const Tensors& tensors, std::optional<int> peer, int tag);
  Handle track(c10::intrusive_ptr<Work> work, c10::Device device, bool is_pending);
  Handle join_parts(std::vector<c10::intrusive_ptr<Work>> parts);
  void put_behind_batches(Collective& call);
  void check_device(OperationKind kind, c10::Device device) const;
  bool is_direct(OperationKind kind) const;
  void log_path(OperationKind kind, c10::Device device, bool stream_waits);

  const Settings settings_;
  const std::shared_ptr<CollectiveQueue> queue_;
  const std::shared_ptr<TransferQueue> transfers_;
  const std::shared_ptr<StreamQueue> stream_queue_;
  const std::shared_ptr<StreamTransfers> stream_transfers_;
  const c10::intrusive_ptr<Options> options_;
  const bool checks_for_nan_;
  const bool has_fatal_failures_;
  const std::shared_ptr<GroupStatus> status_ = std::make_shared<GroupStatus>();
  std::atomic<bool> has_had_batches_{false};
  const std::shared_ptr<flight_recorder::Group> record_;
  std::once_flag record_is_named_;

  std::mutex mutex_;
  std::optional<std::vector<c10::intrusive_ptr<Work>>> coalescing_;
  std::atomic<bool> is_coalescing_{false};  // Spares most calls the mutex.
  std::set<std::string> logged_;
};

}  // namespace pytorch_mpi
