// PyTorch's interface to the backend.
#pragma once

#include "torch/calls/checks.hpp"
#include "torch/work.hpp"

namespace pytorch_mpi {

using Handle = c10::intrusive_ptr<c10d::Work>;
using TensorLists = std::vector<Tensors>;

// The collectives are in calls/. The coalesced ones take one tensor after another.
class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(std::shared_ptr<Group> group, Duration timeout);
  ~ProcessGroup() override;

  const std::string getBackendName() const override { return "mpi"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_->record->made; }
  void setTimeout(Duration timeout) PYTORCH_MPI_OVERRIDE_IF_PRESENT { options_->timeout = timeout; }
  c10::intrusive_ptr<Options> getBackendOptions() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return options_;
  }
  void waitForPendingWorks() override;
  void shutdown() PYTORCH_MPI_OVERRIDE_IF_PRESENT;
  void abort() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    *group_->has_reported_failure = true;
    group_->communicator.abort();
  }

  Handle barrier(const c10d::BarrierOptions& options) override;
  // A time-out of our barrier names the missing ranks anyway.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool) override {
    barrier(options)->wait();
  }
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return only(tensors).is_sparse() ? allreduce_sparse(tensors, options)
                                     : all_reduce(tensors, options);
  }
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return all_reduce(tensors, options);
  }
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return gather_flat({*this, kAllGather}, {output}, {input}, options);
  }
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return gather_flat({*this, kAllGather}, outputs, inputs, options);
  }

  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  Handle gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return gather_flat({*this, {"mpi:gather", c10d::OpType::GATHER}, options.rootRank}, {output},
                       {input}, options);
  }
  Handle scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override;

  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_flat({output}, {input}, options);
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_flat(outputs, inputs, options);
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override;

  Handle send(Tensors& tensors, int destination, int tag) override {
    return transfer({"mpi:send", c10d::OpType::SEND}, tensors, destination, tag);
  }
  Handle recv(Tensors& tensors, int source, int tag) override {
    return transfer({"mpi:recv", c10d::OpType::RECV}, tensors, source, tag);
  }
  Handle recvAnysource(Tensors& tensors, int tag) override {
    return transfer({"mpi:recvAnySource", c10d::OpType::RECVANYSOURCE}, tensors, std::nullopt, tag);
  }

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
  static constexpr CallType kAllGather{"mpi:all_gather", c10d::OpType::_ALLGATHER_BASE};

  struct CallOptions {
    template <typename Options>
    CallOptions(const Options& any) : timeout(any.timeout), is_blocking(compat::is_blocking(any)) {}
    Duration timeout;
    bool is_blocking;
  };

  Handle all_reduce(const Tensors& tensors, const c10d::AllreduceOptions& options);
  Handle gather_flat(const Checks& check, Tensors outputs, Tensors inputs,
                     const CallOptions& options);
  Handle reduce_scatter_flat(Tensors outputs, Tensors inputs,
                             const c10d::ReduceScatterOptions& options);
  Handle submit(TensorCall&& call, const CallOptions& options);
  template <typename PostOptions>
  Handle post(TensorCall&& call, PostOptions options, bool may_stay_open);
  Handle transfer(CallType kind, const Tensors& tensors, std::optional<int> peer, int tag);
  Handle join_parts(const Works& parts);
  std::vector<std::shared_ptr<Request>> batches_to_follow();
  void check_now(const TensorCall& call) const;

  const std::shared_ptr<Group> group_;
  const Settings& settings_ = group_->settings;
  const c10::intrusive_ptr<Options> options_;
  const bool checks_for_nan_;
  const bool has_fatal_failures_;
  const bool compares_calls_;
  std::atomic<bool> has_had_batches_{false};
  std::once_flag record_is_named_;

  std::mutex mutex_;
  std::optional<Works> coalescing_;
  std::atomic<bool> is_coalescing_{false};  // Spares most calls the mutex.
};

}  // namespace pytorch_mpi
