// One call of a collective, checked and ready to run on any thread.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "group/context.hpp"
#include "group/flight_recorder.hpp"
#include "group/work.hpp"

namespace pytorch_mpi {

// A call with its shapes, for TORCH_DISTRIBUTED_DEBUG=DETAIL.
struct Description {
  std::string text;  // The same on every rank.
  // Where sizes may differ between ranks: bytes to and from each.
  std::vector<size_t> sent{};
  std::vector<size_t> received{};
};

struct Collective {
  OperationKind kind;
  c10::Device device;
  Tensors inputs;  // Empty for an all-reduce, which reads its outputs.
  Tensors outputs;
  std::function<Description(const Collective&)> description;
  std::function<void(const Collective&, Context&, Staging&)> run;
  c10d::ReduceOp op{};  // Here, since a function that captured it would need an allocation.
  // Set if `run` is one small call of the engine on the tensor's own memory, and nothing else.
  Call (*as_engine_call)(const Collective&, const Context&) = nullptr;
  flight_recorder::Ticket ticket{};
  bool sends_inputs = true;       // In a broadcast, only the root does.
  bool failure_is_fatal = false;  // Whether the process must fail if the ranks fall out of step.

  const Tensors& tensors_read() const {
    return kind.type == c10d::OpType::ALLREDUCE ? outputs : inputs;
  }
};

struct Membership {
  int rank;
  int size;
};

// Each throws for a wrong argument, and sends nothing. Lists of tensors that are not "for each
// rank" are coalesced: the same collective on one tensor after another.
namespace collectives {

// It also waits for the current stream of `device`.
Collective barrier(c10::Device device);
Collective broadcast(Membership group, const at::Tensor& tensor, int64_t root);
Collective all_gather(Membership group, const Tensors& for_each_rank, const at::Tensor& input);
Collective all_gather_lists(Membership group, const std::vector<Tensors>& for_each_rank,
                            const Tensors& inputs);
Collective all_gather_flat(Membership group, Tensors outputs, Tensors inputs);
Collective gather(Membership group, const Tensors& for_each_rank, const at::Tensor& input,
                  int64_t root);
Collective gather_flat(Membership group, const at::Tensor& output, const at::Tensor& input,
                       int64_t root);
Collective scatter(Membership group, const at::Tensor& output, const Tensors& for_each_rank,
                   int64_t root);
Collective all_to_all(Membership group, const Tensors& outputs, const Tensors& inputs);
Collective all_to_all_flat(Membership group, const at::Tensor& output, const at::Tensor& input,
                           const std::vector<int64_t>& output_rows,
                           const std::vector<int64_t>& input_rows);

Collective all_reduce(const Tensors& tensors, const c10d::ReduceOp& op);
Collective all_reduce_sparse(const at::Tensor& tensor, const c10d::ReduceOp& op);
Collective reduce(Membership group, const at::Tensor& tensor, const c10d::ReduceOp& op,
                  int64_t root);
Collective reduce_scatter(Membership group, const at::Tensor& output, const Tensors& for_each_rank,
                          const c10d::ReduceOp& op);
Collective reduce_scatter_flat(Membership group, Tensors outputs, Tensors inputs,
                               const c10d::ReduceOp& op);

}  // namespace collectives
}  // namespace pytorch_mpi
