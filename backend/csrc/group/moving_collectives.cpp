// The collectives that only move data, and so take every type.
#include <numeric>

#include "group/checks.hpp"

namespace pytorch_mpi::collectives {
namespace {

using c10d::OpType;
using Sizes = std::vector<size_t>;

void exchange(Context& context, Staging& staging, Signature signature, Spans inputs,
              Spans outputs) {
  staging.separate(inputs, outputs, context.rank());
  context.run({signature, {}, {}, std::move(inputs), std::move(outputs)});
}

Signature moving(CallKind kind, const at::Tensor& tensor, int root = Signature::kNoRoot) {
  return {kind, type_code(tensor), Operation::kNone, root};
}

// A list with `value` for one rank and nothing for the others.
template <typename T>
std::vector<T> only_for(int64_t rank, Membership group, T value) {
  std::vector<T> values(group.size);
  values[rank] = value;
  return values;
}

Sizes sizes_of(const Tensors& tensors, Membership group) {
  Sizes sizes(group.size);
  for (size_t rank = 0; rank < tensors.size(); ++rank) sizes[rank] = tensors[rank].nbytes();
  return sizes;
}

Spans split_at(Span whole, const Sizes& sizes) {
  Spans spans;
  spans.reserve(sizes.size());
  size_t offset = 0;
  for (const size_t size : sizes) {
    spans.push_back(whole.slice(offset, size));
    offset += size;
  }
  return spans;
}

// The bytes for each rank, from the rows for each rank. No rows mean equal parts.
Sizes split_sizes(const Checks& check, Membership group, const char* role, const at::Tensor& tensor,
                  const std::vector<int64_t>& rows) {
  check.require(tensor.dim() > 0, "the ", role, " needs a first dimension to split.");
  const int64_t length = tensor.size(0);
  if (rows.empty()) {
    check.require(length % group.size == 0, "the ", role, "'s ", length,
                  " rows do not divide equally among ", group.size, " ranks. Pass ", role,
                  "_split_sizes.");
    return Sizes(group.size, tensor.nbytes() / group.size);
  }
  check.one_for_each_rank("a list of split sizes", rows.size(), group);
  const bool in_range = std::all_of(rows.begin(), rows.end(),
                                    [&](int64_t count) { return 0 <= count && count <= length; });
  check.require(in_range && std::accumulate(rows.begin(), rows.end(), int64_t{0}) == length, role,
                "_split_sizes ", c10::IntArrayRef(rows), " must be non-negative and add up to the ",
                length, " rows of the ", role, ".");
  Sizes sizes;
  for (const int64_t count : rows) sizes.push_back(count ? tensor.nbytes() / length * count : 0);
  return sizes;
}

// Gather and scatter take a list on the root only.
void check_rooted_list(const Checks& check, Membership group, const Tensors& for_each_rank,
                       const at::Tensor& own, int64_t root) {
  check.rank("root", root, group);
  if (group.rank == root) {
    check.list(group, for_each_rank, own);
  } else {
    check.require(for_each_rank.empty(), "only the root may pass a list.");
  }
}

Description inputs_agree(const Collective& call) {
  return {describe(call.inputs)};
}
Description outputs_agree(const Collective& call) {
  return {describe(call.outputs)};
}

}  // namespace

Collective barrier(c10::Device device) {
  return {{"mpi:barrier", OpType::BARRIER},
          device,
          {},
          {},
          inputs_agree,
          [](const Collective&, Context& context, Staging&) {
            const Spans nothing(context.size());
            context.run({{CallKind::kBarrier}, {}, {}, nothing, nothing});
          }};
}

Collective broadcast(Membership group, const at::Tensor& tensor, int64_t root) {
  const OperationKind kind{"mpi:broadcast", OpType::BROADCAST};
  const Checks check(kind);
  check.rank("root", root, group);
  const bool is_root = group.rank == root;
  const c10::Device device = check.tensors({tensor}, is_root ? Tensors{} : Tensors{tensor});
  return {kind,
          device,
          {tensor},
          {tensor},
          [=](const Collective& call) {
            return Description{c10::str(describe(call.inputs), ", root ", root)};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            const at::Tensor& data = call.inputs[0];
            const Span span = is_root ? staging.read(data) : staging.write(data);
            context.run({moving(CallKind::kBroadcast, data, root), span, span});
          }};
}

Collective all_gather(Membership group, const Tensors& for_each_rank, const at::Tensor& input) {
  const OperationKind kind{"mpi:all_gather", OpType::ALLGATHER};
  const Checks check(kind);
  const c10::Device device = check.tensors({input}, for_each_rank);
  check.list(group, for_each_rank, input);
  return {kind,
          device,
          {input},
          for_each_rank,
          outputs_agree,
          [](const Collective& call, Context& context, Staging& staging) {
            const Spans outputs = staging.write(call.outputs);
            exchange(context, staging, moving(CallKind::kAllGather, call.inputs[0]),
                     Spans(context.size(), staging.read(call.inputs[0])), outputs);
          }};
}

Collective all_gather_lists(Membership group, const std::vector<Tensors>& for_each_rank,
                            const Tensors& inputs) {
  const OperationKind kind{"mpi:all_gather", OpType::ALLGATHER_COALESCED};
  const Checks check(kind);
  check.one_for_each_rank("the list of outputs", for_each_rank.size(), group);
  Tensors outputs;
  for (const Tensors& list : for_each_rank) {
    check.paired(list, inputs);
    outputs.insert(outputs.end(), list.begin(), list.end());
  }
  const auto outputs_of = [group](const Tensors& all, size_t input) {
    Tensors column;
    for (size_t i = input; i < all.size(); i += all.size() / group.size) column.push_back(all[i]);
    return column;
  };
  const c10::Device device = check.tensors(inputs, outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check.list(group, outputs_of(outputs, i), inputs[i]);
  }
  return {kind,
          device,
          inputs,
          outputs,
          outputs_agree,
          [=](const Collective& call, Context& context, Staging& staging) {
            for (size_t i = 0; i < call.inputs.size(); ++i) {
              const Spans parts = staging.write(outputs_of(call.outputs, i));
              exchange(context, staging, moving(CallKind::kAllGather, call.inputs[i]),
                       Spans(group.size, staging.read(call.inputs[i])), parts);
            }
          }};
}

Collective all_gather_flat(Membership group, Tensors outputs, Tensors inputs) {
  const OperationKind kind{"mpi:all_gather", OpType::_ALLGATHER_BASE};
  const Checks check(kind);
  check.paired(outputs, inputs);
  const c10::Device device = check.tensors(inputs, outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check.holds("the output", outputs[i], group.size, "each rank's input", inputs[i]);
  }
  return {kind,
          device,
          std::move(inputs),
          std::move(outputs),
          inputs_agree,
          [=](const Collective& call, Context& context, Staging& staging) {
            for (size_t i = 0; i < call.inputs.size(); ++i) {
              Spans parts = split_evenly(staging.write(call.outputs[i]), group.size);
              exchange(context, staging, moving(CallKind::kAllGather, call.inputs[i]),
                       Spans(group.size, staging.read(call.inputs[i])), std::move(parts));
            }
          }};
}

Collective gather(Membership group, const Tensors& for_each_rank, const at::Tensor& input,
                  int64_t root) {
  const OperationKind kind{"mpi:gather", OpType::GATHER};
  const Checks check(kind);
  const c10::Device device = check.tensors({input}, for_each_rank);
  check_rooted_list(check, group, for_each_rank, input, root);
  return {kind,
          device,
          {input},
          for_each_rank,
          [=](const Collective& call) {
            return Description{c10::str(type_name(call.inputs[0]), ", root ", root),
                               only_for(root, group, call.inputs[0].nbytes()),
                               sizes_of(call.outputs, group)};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            Spans outputs = staging.write(call.outputs);
            outputs.resize(group.size);
            exchange(context, staging, moving(CallKind::kGather, call.inputs[0], root),
                     only_for(root, group, staging.read(call.inputs[0])), outputs);
          }};
}

Collective gather_flat(Membership group, const at::Tensor& output, const at::Tensor& input,
                       int64_t root) {
  const OperationKind kind{"mpi:gather", OpType::GATHER};
  const Checks check(kind);
  check.rank("root", root, group);
  const bool is_root = group.rank == root;
  const c10::Device device = check.tensors({input}, {output});
  if (is_root) check.holds("the output", output, group.size, "each rank's input", input);
  return {kind,
          device,
          {input},
          {output},
          [=](const Collective& call) {
            return Description{c10::str(describe(call.inputs), ", root ", root)};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            const Span whole = is_root ? staging.write(call.outputs[0]) : Span{};
            exchange(context, staging, moving(CallKind::kGather, call.inputs[0], root),
                     only_for(root, group, staging.read(call.inputs[0])),
                     split_evenly(whole, group.size));
          }};
}

Collective scatter(Membership group, const at::Tensor& output, const Tensors& for_each_rank,
                   int64_t root) {
  const OperationKind kind{"mpi:scatter", OpType::SCATTER};
  const Checks check(kind);
  const c10::Device device = check.tensors(for_each_rank, {output});
  check_rooted_list(check, group, for_each_rank, output, root);
  return {kind,
          device,
          for_each_rank,
          {output},
          [=](const Collective& call) {
            return Description{c10::str(type_name(call.outputs[0]), ", root ", root),
                               sizes_of(call.inputs, group),
                               only_for(root, group, call.outputs[0].nbytes())};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            const Spans outputs = only_for(root, group, staging.write(call.outputs[0]));
            Spans inputs = staging.read(call.inputs);
            inputs.resize(group.size);
            exchange(context, staging, moving(CallKind::kScatter, call.outputs[0], root),
                     std::move(inputs), outputs);
          }};
}

Collective all_to_all(Membership group, const Tensors& outputs, const Tensors& inputs) {
  const OperationKind kind{"mpi:all_to_all", OpType::ALLTOALL};
  const Checks check(kind);
  check.one_for_each_rank("the list of inputs", inputs.size(), group);
  const c10::Device device = check.tensors(inputs, outputs);
  check.same_type(inputs, inputs[0]);
  check.list(group, outputs, inputs[group.rank]);
  return {kind,
          device,
          inputs,
          outputs,
          [=](const Collective& call) {
            return Description{type_name(call.inputs[0]), sizes_of(call.inputs, group),
                               sizes_of(call.outputs, group)};
          },
          [](const Collective& call, Context& context, Staging& staging) {
            const Spans parts = staging.write(call.outputs);
            exchange(context, staging, moving(CallKind::kAllToAll, call.inputs[0]),
                     staging.read(call.inputs), parts);
          }};
}

Collective all_to_all_flat(Membership group, const at::Tensor& output, const at::Tensor& input,
                           const std::vector<int64_t>& output_rows,
                           const std::vector<int64_t>& input_rows) {
  const OperationKind kind{"mpi:all_to_all", OpType::ALLTOALL_BASE};
  const Checks check(kind);
  const c10::Device device = check.tensors({input}, {output});
  check.same_type({output}, input);
  const Sizes sent = split_sizes(check, group, "input", input, input_rows);
  const Sizes received = split_sizes(check, group, "output", output, output_rows);
  check.require(sent[group.rank] == received[group.rank], "this rank's own part has ",
                sent[group.rank], " bytes in the input but ", received[group.rank],
                " in the output.");
  return {kind,
          device,
          {input},
          {output},
          [=](const Collective& call) {
            return Description{type_name(call.inputs[0]), sent, received};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            Spans parts = split_at(staging.write(call.outputs[0]), received);
            exchange(context, staging, moving(CallKind::kAllToAll, call.inputs[0]),
                     split_at(staging.read(call.inputs[0]), sent), std::move(parts));
          }};
}

}  // namespace pytorch_mpi::collectives
