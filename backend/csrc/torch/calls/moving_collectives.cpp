// The collectives that only move data, and so take every type.
#include <numeric>

#include "torch/process_group.hpp"

namespace pytorch_mpi {
namespace {

using c10d::OpType;
using Sizes = std::vector<size_t>;

// A list that is too short has nothing for the remaining ranks.
Call exchange(const Context& context, CallKind kind, const TensorCall& call, const at::Tensor& own,
              Spans inputs, Spans outputs) {
  inputs.resize(context.size());
  outputs.resize(context.size());
  context.staging.separate(inputs, outputs, context.rank());
  const Signature signature{kind, type_code(own.scalar_type()), Operation::kNone, call.root};
  return {signature, {}, {}, std::move(inputs), std::move(outputs)};
}

// Its inputs go to all ranks, or to the root. Each has a flat output, or one from each rank.
Call gather_part(const TensorCall& call, const Context& context, size_t index) {
  Spans outputs;
  for (size_t i = index; i < call.outputs.size() && call.writes_outputs; i += call.inputs.size())
    outputs.push_back(context.staging.write(call.outputs[i]));
  if (outputs.size() == 1) outputs = split_evenly(outputs[0], context.size());
  const Span input = context.staging.read(call.inputs[index]);
  const bool is_for_all = call.root == Signature::kNoRoot;
  Spans inputs(context.size(), is_for_all ? input : Span{});
  if (!is_for_all) inputs[call.root] = input;
  return exchange(context, is_for_all ? CallKind::kAllGather : CallKind::kGather, call,
                  call.inputs[index], std::move(inputs), std::move(outputs));
}

Sizes sizes_of(const Tensors& tensors, int ranks) {
  Sizes sizes(ranks);
  for (size_t rank = 0; rank < tensors.size(); ++rank) sizes[rank] = tensors[rank].nbytes();
  return sizes;
}

template <typename T>
std::vector<T> only_for(int rank, int ranks, T value) {
  std::vector<T> values(ranks);
  values[rank] = value;
  return values;
}

Spans split_at(Span whole, const Sizes& sizes) {
  Spans spans;
  spans.reserve(sizes.size());
  for (const size_t size : sizes) {
    spans.push_back(whole.slice(0, size));
    whole = whole.slice(size, SIZE_MAX);
  }
  return spans;
}

// The bytes for each rank, from the rows for each rank. No rows mean equal parts.
Sizes split_sizes(const Checks& check, const char* role, const at::Tensor& tensor,
                  const std::vector<int64_t>& rows) {
  check.require(tensor.dim() > 0, "the ", role, " needs a first dimension to split.");
  const int64_t length = tensor.size(0);
  if (rows.empty()) {
    check.require(length % check.ranks == 0, "the ", role, "'s ", length,
                  " rows do not divide equally among ", check.ranks, " ranks. Pass ", role,
                  "_split_sizes.");
    return Sizes(check.ranks, tensor.nbytes() / check.ranks);
  }
  check.one_for_each_rank("a list of split sizes", rows.size());
  const bool in_range = std::all_of(rows.begin(), rows.end(),
                                    [&](int64_t count) { return 0 <= count && count <= length; });
  check.require(in_range && std::accumulate(rows.begin(), rows.end(), int64_t{0}) == length, role,
                "_split_sizes ", c10::IntArrayRef(rows), " must be non-negative and add up to the ",
                length, " rows of the ", role, ".");
  Sizes sizes;
  for (const int64_t count : rows) sizes.push_back(count ? tensor.nbytes() / length * count : 0);
  return sizes;
}

Description outputs_agree(const TensorCall& call) {
  return {describe(call.outputs)};
}

}  // namespace

// It also waits for the current stream.
Handle ProcessGroup::barrier(const c10d::BarrierOptions& options) {
  TensorCall call{{"mpi:barrier", OpType::BARRIER},
                  cuda_driver::device_in_use().value_or(at::kCPU)};
  call.part = [](const TensorCall&, const Context& context, size_t) {
    return Call{{CallKind::kBarrier}, {}, {}, Spans(context.size()), Spans(context.size())};
  };
  return submit(std::move(call), options);
}

Handle ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const Checks check(*this, {"mpi:broadcast", OpType::BROADCAST}, options.rootRank);
  TensorCall call = check.call({only(tensors)}, tensors, /*writes_outputs=*/!check.is_root());
  call.part = [](const TensorCall& call, const Context& context, size_t) {
    const at::Tensor& data = call.inputs[0];
    const Span span =
        call.writes_outputs ? context.staging.write(data) : context.staging.read(data);
    const Signature signature{CallKind::kBroadcast, type_code(data.scalar_type()), Operation::kNone,
                              call.root};
    return Call{signature, span, span};
  };
  return submit(std::move(call), options);
}

Handle ProcessGroup::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const Checks check(*this, {"mpi:all_gather", OpType::ALLGATHER});
  TensorCall call = check.call({only(inputs)}, only(outputs));
  check.list(call.outputs, inputs[0]);
  const auto is_alike = [&](const at::Tensor& part) { return part.is_same_size(call.outputs[0]); };
  call.kind.stacks_outputs =
      acts_as_nccl(call.device) && std::all_of(call.outputs.begin(), call.outputs.end(), is_alike);
  call.description = outputs_agree;
  call.part = gather_part;
  return submit(std::move(call), options);
}

Handle ProcessGroup::allgather_coalesced(TensorLists& for_each_rank, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  const Checks check(*this, {"mpi:all_gather", OpType::ALLGATHER_COALESCED});
  check.one_for_each_rank("the list of outputs", for_each_rank.size());
  Tensors outputs;
  for (const Tensors& list : for_each_rank) {
    check.paired(list, inputs);
    outputs.insert(outputs.end(), list.begin(), list.end());
  }
  TensorCall call = check.call(inputs, std::move(outputs));
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors column;
    for (const Tensors& list : for_each_rank) column.push_back(list[i]);
    check.list(column, inputs[i]);
  }
  call.description = outputs_agree;
  call.part = gather_part;
  call.parts = inputs.size();
  return submit(std::move(call), options);
}

Handle ProcessGroup::gather_flat(const Checks& check, Tensors outputs, Tensors inputs,
                                 const CallOptions& options) {
  check.paired(outputs, inputs);
  TensorCall call = check.call(std::move(inputs), std::move(outputs),
                               check.root == Signature::kNoRoot || check.is_root());
  for (size_t i = 0; i < call.inputs.size() && call.writes_outputs; ++i)
    check.holds("the output", call.outputs[i], getSize(), "each rank's input", call.inputs[i]);
  call.part = gather_part;
  call.parts = call.inputs.size();
  return submit(std::move(call), options);
}

Handle ProcessGroup::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const Checks check(*this, {"mpi:gather", OpType::GATHER}, options.rootRank);
  TensorCall call = check.call({only(inputs)}, check.list_of_root(outputs, only(inputs)));
  call.description = [ranks = getSize()](const TensorCall& call) {
    return Description{type_name(call.inputs[0]),
                       only_for(call.root, ranks, call.inputs[0].nbytes()),
                       sizes_of(call.outputs, ranks)};
  };
  call.part = gather_part;
  return submit(std::move(call), options);
}

Handle ProcessGroup::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  const Checks check(*this, {"mpi:scatter", OpType::SCATTER}, options.rootRank);
  TensorCall call = check.call(check.list_of_root(inputs, only(outputs)), outputs);
  call.description = [ranks = getSize()](const TensorCall& call) {
    return Description{type_name(call.outputs[0]), sizes_of(call.inputs, ranks),
                       only_for(call.root, ranks, call.outputs[0].nbytes())};
  };
  call.part = [](const TensorCall& call, const Context& context, size_t) {
    return exchange(context, CallKind::kScatter, call, call.outputs[0],
                    context.staging.read(call.inputs),
                    only_for(call.root, context.size(), context.staging.write(call.outputs[0])));
  };
  return submit(std::move(call), options);
}

Handle ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  const Checks check(*this, {"mpi:all_to_all", OpType::ALLTOALL});
  check.one_for_each_rank("the list of inputs", inputs.size());
  TensorCall call = check.call(inputs, outputs);
  check.same_type(inputs, inputs[0]);
  check.list(outputs, inputs[getRank()]);
  call.description = [ranks = getSize()](const TensorCall& call) {
    return Description{type_name(call.inputs[0]), sizes_of(call.inputs, ranks),
                       sizes_of(call.outputs, ranks)};
  };
  call.part = [](const TensorCall& call, const Context& context, size_t) {
    return exchange(context, CallKind::kAllToAll, call, call.inputs[0],
                    context.staging.read(call.inputs), context.staging.write(call.outputs));
  };
  return submit(std::move(call), options);
}

Handle ProcessGroup::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<int64_t>& output_rows,
                                   std::vector<int64_t>& input_rows,
                                   const c10d::AllToAllOptions& options) {
  const Checks check(*this, {"mpi:all_to_all", OpType::ALLTOALL_BASE});
  TensorCall call = check.call({input}, {output});
  check.same_type({output}, input);
  const Sizes sent = split_sizes(check, "input", input, input_rows);
  const Sizes received = split_sizes(check, "output", output, output_rows);
  check.require(sent[rank_] == received[rank_], "this rank's own part has ", sent[rank_],
                " bytes in the input but ", received[rank_], " in the output.");
  call.description = [=](const TensorCall& call) {
    return Description{type_name(call.inputs[0]), sent, received};
  };
  call.part = [=](const TensorCall& call, const Context& context, size_t) {
    return exchange(context, CallKind::kAllToAll, call, call.inputs[0],
                    split_at(context.staging.read(call.inputs[0]), sent),
                    split_at(context.staging.write(call.outputs[0]), received));
  };
  return submit(std::move(call), options);
}

}  // namespace pytorch_mpi
