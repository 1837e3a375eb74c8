// The collectives that do arithmetic.
#include <ATen/ATen.h>

#include "group/checks.hpp"
#include "kernels/kernels.hpp"
#include "torch_compat.hpp"

namespace pytorch_mpi::collectives {
namespace {

using c10d::OpType;
using c10d::ReduceOp;

// Sending this much costs an asynchronous caller less than waking another thread.
constexpr size_t kMostBytesAtOnce = 4 << 10;

struct NamedOperation {
  Operation operation;
  const char* name;
};

NamedOperation translate(const ReduceOp& op) {
  // clang-format off
  switch (op.op_) {
    case ReduceOp::SUM:        return {Operation::kSum, "SUM"};
    case ReduceOp::PREMUL_SUM: return {Operation::kSum, "PREMUL_SUM"};
    case ReduceOp::AVG:        return {Operation::kAverage, "AVG"};
    case ReduceOp::PRODUCT:    return {Operation::kProduct, "PRODUCT"};
    case ReduceOp::MIN:        return {Operation::kMin, "MIN"};
    case ReduceOp::MAX:        return {Operation::kMax, "MAX"};
    case ReduceOp::BAND:       return {Operation::kAnd, "BAND"};
    case ReduceOp::BOR:        return {Operation::kOr, "BOR"};
    case ReduceOp::BXOR:       return {Operation::kXor, "BXOR"};
    default: C10_THROW_ERROR(ValueError, c10::str("unknown ReduceOp ", int{op.op_}));
  }
  // clang-format on
}

bool is_reducible(const at::Tensor& tensor, const ReduceOp& op) {
  if (op.op_ == ReduceOp::PREMUL_SUM && at::isIntegralType(tensor.scalar_type(), true))
    return false;
  return find_kernel(tensor.scalar_type(), translate(op).operation).has_value();
}

void check_reducible(const Checks& check, const Tensors& tensors, const ReduceOp& op) {
  check.require(op.op_ != ReduceOp::PREMUL_SUM || op.supplement_,
                "ReduceOp.PREMUL_SUM needs a factor.");
  for (const at::Tensor& tensor : tensors) {
    if (is_reducible(tensor, op)) continue;
    check.require(false, "ReduceOp.", translate(op).name, " is not defined for ", type_name(tensor),
                  ". Convert the tensor, or choose another operation.");
  }
}

// What this rank puts into the reduction. With PREMUL_SUM, each rank has a factor of its own.
at::Tensor contribution(const at::Tensor& input, const ReduceOp& op, Staging& staging) {
  if (op.op_ != ReduceOp::PREMUL_SUM) return input;
  const auto& factor = static_cast<const compat::PreMultiplier&>(*op.supplement_);
  at::Tensor scaled;
  staging.compute([&] {
    scaled = input * (factor.tensor_factor.defined() ? factor.tensor_factor.item()
                                                     : at::Scalar(factor.double_factor));
  });
  staging.hold(scaled);
  return scaled;
}

// The input and output spans of a tensor that is reduced in place.
std::pair<Span, Span> stage_in_place(const at::Tensor& tensor, const ReduceOp& op,
                                     Staging& staging) {
  if (op.op_ == ReduceOp::PREMUL_SUM) {
    return {staging.read(contribution(tensor, op, staging)), staging.write(tensor)};
  }
  const Span data = staging.update(tensor);
  return {data, data};
}

Call reduction(const Context& context, CallKind kind, const at::Tensor& tensor, const ReduceOp& op,
               Span input, Span output, int root = Signature::kNoRoot) {
  const Operation operation = translate(op).operation;
  return {{kind, type_code(tensor, operation), operation, root},
          input,
          output,
          {},
          {},
          *find_kernel(tensor.scalar_type(), operation, context.may_saturate_float8)};
}

Call all_reduce_in_place(const Collective& call, const Context& context) {
  const at::Tensor& tensor = call.outputs[0];
  const Span data = writable_span_of(tensor);
  return reduction(context, CallKind::kAllReduce, tensor, call.op, data, data);
}

void scatter_reduced(Context& context, Staging& staging, const at::Tensor& tensor,
                     const ReduceOp& op, Spans inputs, Span output) {
  Spans outputs(context.size());
  outputs[context.rank()] = output;
  staging.separate(inputs, outputs, context.rank());
  Call call = reduction(context, CallKind::kReduceScatter, tensor, op, {}, output);
  call.inputs = std::move(inputs);
  context.run(std::move(call));
}

Description inputs_and_op_agree(const Collective& call) {
  return {c10::str(describe(call.tensors_read()), ", ", translate(call.op).name)};
}

// Every rank's `part`, one after another along the first dimension.
at::Tensor gather_rows(Context& context, Staging& staging, const at::Tensor& part,
                       const std::vector<int64_t>& rows, Operation operation) {
  at::Tensor whole;
  Tensors places;
  staging.compute([&] {
    std::vector<int64_t> shape = part.sizes().vec();
    shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
    whole = part.new_empty(shape);
    places = whole.split_with_sizes(rows);
  });
  staging.hold(part);
  staging.hold(whole);
  context.run({{CallKind::kSparseAllReduce, type_code(part), operation},
               {},
               {},
               Spans(context.size(), staging.read(part)),
               staging.write(places)});
  return whole;
}

// All ranks add up the same entries in the same order, and so get the same bits.
void sum_sparse(Context& context, Staging& staging, const at::Tensor& tensor,
                const at::Tensor& output, bool average) {
  at::Tensor indices, values;
  staging.compute([&] {
    const at::Tensor own = tensor.coalesce();
    indices = own._indices().t();
    values = average ? own._values() / context.size() : own._values();
  });
  std::vector<int64_t> rows;
  const std::string shape = c10::str(" entries of ", describe({tensor}));
  const std::string own = std::to_string(values.size(0)) + shape;
  for (const auto& text : context.all_gather_text(CallKind::kSparseAllReduce, own)) {
    size_t digits = 0;
    rows.push_back(std::stoll(text, &digits));
    if (text.substr(digits) == shape) continue;
    throw OutOfStepError(c10::str(
        "the ranks' calls differ: ", name_ranks({context.members.world_rank(rows.size() - 1)}),
        " has ", text, ", and this rank has ", own, "."));
  }
  const Operation operation = average ? Operation::kAverage : Operation::kSum;
  indices = gather_rows(context, staging, indices, rows, operation);
  values = gather_rows(context, staging, values, rows, operation);
  staging.compute([&] {
    const at::Tensor all = at::_sparse_coo_tensor_with_dims_and_tensors(
        tensor.sparse_dim(), tensor.dense_dim(), tensor.sizes(), indices.t().contiguous(), values,
        tensor.options());
    output.copy_(all.coalesce());
  });
}

}  // namespace

Collective all_reduce(const Tensors& tensors, const ReduceOp& op) {
  const OperationKind kind{"mpi:all_reduce", OpType::ALLREDUCE};
  const Checks check(kind);
  const c10::Device device = check.tensors({}, tensors);
  check_reducible(check, tensors, op);
  const bool is_one_small_call = tensors.size() == 1 && device.is_cpu() && is_plain(tensors[0]) &&
                                 tensors[0].nbytes() <= kMostBytesAtOnce &&
                                 op.op_ != ReduceOp::PREMUL_SUM;
  return {kind,
          device,
          {},
          tensors,
          inputs_and_op_agree,
          [](const Collective& call, Context& context, Staging& staging) {
            for (const at::Tensor& tensor : call.outputs) {
              const auto [input, output] = stage_in_place(tensor, call.op, staging);
              context.run(reduction(context, CallKind::kAllReduce, tensor, call.op, input, output));
              staging.finish();
            }
          },
          op,
          is_one_small_call ? all_reduce_in_place : nullptr};
}

Collective all_reduce_sparse(const at::Tensor& tensor, const ReduceOp& op) {
  const OperationKind kind{"mpi:sparse_all_reduce", OpType::_ALLREDUCE_SPARSE};
  const Checks check(kind);
  check.require(tensor.is_sparse(), "the tensor must be sparse, in COO layout.");
  const bool average = op.op_ == ReduceOp::AVG && !at::isIntegralType(tensor.scalar_type(), true);
  check.require(op.op_ == ReduceOp::SUM || average, "a sparse tensor takes SUM, or AVG if it is ",
                "floating-point, but got ", translate(op).name, ". Convert it with to_dense().");
  return {kind,
          tensor.device(),
          {tensor.detach().clone()},  // A snapshot does not cover a sparse tensor.
          {tensor},
          inputs_and_op_agree,
          [average](const Collective& call, Context& context, Staging& staging) {
            sum_sparse(context, staging, call.inputs[0], call.outputs[0], average);
          },
          op};
}

Collective reduce(Membership group, const at::Tensor& tensor, const ReduceOp& op, int64_t root) {
  const OperationKind kind{"mpi:reduce", OpType::REDUCE};
  const Checks check(kind);
  check.rank("root", root, group);
  const bool is_root = group.rank == root;
  const c10::Device device = check.tensors({tensor}, is_root ? Tensors{tensor} : Tensors{});
  check_reducible(check, {tensor}, op);
  return {kind,
          device,
          {tensor},
          {tensor},
          [=](const Collective& call) {
            return Description{c10::str(inputs_and_op_agree(call).text, ", root ", root)};
          },
          [=](const Collective& call, Context& context, Staging& staging) {
            const at::Tensor& data = call.inputs[0];
            const auto [input, output] =
                is_root ? stage_in_place(data, call.op, staging)
                        : std::pair(staging.read(contribution(data, call.op, staging)), Span{});
            context.run(reduction(context, CallKind::kReduce, data, call.op, input, output, root));
          },
          op};
}

Collective reduce_scatter(Membership group, const at::Tensor& output, const Tensors& for_each_rank,
                          const ReduceOp& op) {
  const OperationKind kind{"mpi:reduce_scatter", OpType::REDUCE_SCATTER};
  const Checks check(kind);
  const c10::Device device = check.tensors(for_each_rank, {output});
  check.list(group, for_each_rank, output);
  check_reducible(check, {output}, op);
  return {kind,
          device,
          for_each_rank,
          {output},
          inputs_and_op_agree,
          [](const Collective& call, Context& context, Staging& staging) {
            const Span result = staging.write(call.outputs[0]);
            Spans inputs;
            for (const at::Tensor& input : call.inputs) {
              inputs.push_back(staging.read(contribution(input, call.op, staging)));
            }
            scatter_reduced(context, staging, call.outputs[0], call.op, std::move(inputs), result);
          },
          op};
}

Collective reduce_scatter_flat(Membership group, Tensors outputs, Tensors inputs,
                               const ReduceOp& op) {
  const OperationKind kind{"mpi:reduce_scatter", OpType::_REDUCE_SCATTER_BASE};
  const Checks check(kind);
  check.paired(outputs, inputs);
  const c10::Device device = check.tensors(inputs, outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check.holds("the input", inputs[i], group.size, "each rank's output", outputs[i]);
  }
  check_reducible(check, inputs, op);
  return {kind,
          device,
          std::move(inputs),
          std::move(outputs),
          inputs_and_op_agree,
          [](const Collective& call, Context& context, Staging& staging) {
            for (size_t i = 0; i < call.inputs.size(); ++i) {
              const Span result = staging.write(call.outputs[i]);
              const Span whole = staging.read(contribution(call.inputs[i], call.op, staging));
              scatter_reduced(context, staging, call.inputs[i], call.op,
                              split_evenly(whole, context.size()), result);
              staging.finish();
            }
          },
          op};
}

}  // namespace pytorch_mpi::collectives
