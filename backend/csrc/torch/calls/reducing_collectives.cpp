// The collectives that do arithmetic.
#include <ATen/ATen.h>

#include "torch/process_group.hpp"

namespace pytorch_mpi {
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

Description inputs_and_op_agree(const TensorCall& call) {
  return {c10::str(describe(call.tensors_read()), ", ", translate(call.op).name)};
}

TensorCall reducing(const Checks& check, const ReduceOp& op, Tensors inputs, Tensors outputs,
                    bool writes_outputs = true) {
  TensorCall call = check.call(std::move(inputs), std::move(outputs), writes_outputs);
  const bool is_scaled = op.op_ == ReduceOp::PREMUL_SUM;
  check.require(!is_scaled || op.supplement_, "ReduceOp.PREMUL_SUM needs a factor.");
  for (const at::Tensor& tensor : call.outputs) {
    const at::ScalarType type = tensor.scalar_type();
    if (kernel_for(type, translate(op).operation, false) &&
        !(is_scaled && at::isIntegralType(type, true)))
      continue;
    check.require(false, "ReduceOp.", translate(op).name, " is not defined for ", type_name(tensor),
                  ". Convert the tensor, or choose another operation.");
  }
  call.op = op;
  call.description = inputs_and_op_agree;
  return call;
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

Call reduction(const TensorCall& call, const Context& context, CallKind kind, at::ScalarType type,
               Span input, Span output) {
  const Operation operation = translate(call.op).operation;
  const Kernel kernel = *kernel_for(type, operation, context.saturates_float8);
  return {{kind, type_code(type, operation), operation, call.root}, input, output, {}, {}, kernel};
}

Call reduce_in_place(const TensorCall& call, const Context& context, size_t index) {
  const at::Tensor& tensor = call.outputs[index];
  Staging& staging = context.staging;
  const bool is_one_span = call.writes_outputs && call.op.op_ != ReduceOp::PREMUL_SUM;
  const Span input =
      is_one_span ? staging.update(tensor) : staging.read(contribution(tensor, call.op, staging));
  const Span output = is_one_span ? input : call.writes_outputs ? staging.write(tensor) : Span{};
  const CallKind kind = call.root == Signature::kNoRoot ? CallKind::kAllReduce : CallKind::kReduce;
  return reduction(call, context, kind, tensor.scalar_type(), input, output);
}

// Each output has a flat input, or one for each rank.
Call reduce_and_scatter(const TensorCall& call, const Context& context, size_t index) {
  Staging& staging = context.staging;
  const at::Tensor& output = call.outputs[index];
  Call part = reduction(call, context, CallKind::kReduceScatter, output.scalar_type(), {},
                        staging.write(output));
  for (size_t i = index; i < call.inputs.size(); i += call.outputs.size())
    part.inputs.push_back(staging.read(contribution(call.inputs[i], call.op, staging)));
  if (part.inputs.size() == 1) part.inputs = split_evenly(part.inputs[0], context.size());
  Spans outputs(context.size());
  outputs[context.rank()] = part.output;
  staging.separate(part.inputs, outputs, context.rank());
  return part;
}

// The ranks tell each other how many entries they have, and then gather all indices and all values.
// So they add up the same entries in the same order, and get the same bits.
class SparseSum {
 public:
  static constexpr size_t kParts = TextGather::kParts + 2;

  Call part(const TensorCall& call, const Context& context, size_t index) {
    const at::Tensor& tensor = call.inputs[0];
    const bool average = call.op.op_ == ReduceOp::AVG;
    const std::string shape = c10::str(" entries of ", describe({tensor}));
    if (index == 0) {
      context.staging.compute([&] {
        const at::Tensor own = tensor.coalesce();
        columns_[0] = own._indices().t();
        columns_[1] = average ? own._values() / context.size() : own._values();
      });
      sizes_.own = std::to_string(columns_[1].size(0)) + shape;
    }
    if (index < TextGather::kParts) return sizes_.part(CallKind::kSparseAllReduce, context, index);
    return gather_rows(context, columns_[index - TextGather::kParts], rows(context, shape),
                       average ? Operation::kAverage : Operation::kSum);
  }

  void add_up(const TensorCall& call, const Context& context) {
    const at::Tensor& tensor = call.inputs[0];
    context.staging.compute([&] {
      const at::Tensor all = at::_sparse_coo_tensor_with_dims_and_tensors(
          tensor.sparse_dim(), tensor.dense_dim(), tensor.sizes(), columns_[0].t().contiguous(),
          columns_[1], tensor.options());
      call.outputs[0].copy_(all.coalesce());
    });
  }

 private:
  std::vector<int64_t> rows(const Context& context, const std::string& shape) const {
    std::vector<int64_t> rows;
    for (const std::string& text : sizes_.all) {
      size_t digits = 0;
      rows.push_back(std::stoll(text, &digits));
      if (text.substr(digits) == shape) continue;
      throw OutOfStepError(c10::str(
          "the ranks' calls differ: ", name_ranks({context.members.world_rank(rows.size() - 1)}),
          " has ", text, ", and this rank has ", sizes_.own, "."));
    }
    return rows;
  }

  // Replaces `column` with every rank's, one after another along the first dimension.
  static Call gather_rows(const Context& context, at::Tensor& column,
                          const std::vector<int64_t>& rows, Operation operation) {
    const at::Tensor own = column;
    Tensors parts;
    context.staging.compute([&] {
      std::vector<int64_t> shape = own.sizes().vec();
      shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
      column = own.new_empty(shape);
      parts = column.split_with_sizes(rows);
    });
    context.staging.hold(own);
    return {{CallKind::kSparseAllReduce, type_code(own.scalar_type()), operation},
            {},
            {},
            Spans(context.size(), context.staging.read(own)),
            context.staging.write(parts)};
  }

  TextGather sizes_;
  at::Tensor columns_[2];  // The indices, with a row for each entry, and the values.
};

}  // namespace

Handle ProcessGroup::all_reduce(const Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Checks check(*this, {"mpi:all_reduce", OpType::ALLREDUCE});
  TensorCall call = reducing(check, options.reduceOp, {}, tensors);
  call.part = reduce_in_place;
  call.parts = tensors.size();
  call.is_small = tensors.size() == 1 && call.device.is_cpu() && is_plain(tensors[0]) &&
                  tensors[0].nbytes() <= kMostBytesAtOnce && call.op.op_ != ReduceOp::PREMUL_SUM;
  if (call.is_small) {
    const Span span = writable_span_of(tensors[0]);
    call.part = [data = span.data, bytes = static_cast<uint32_t>(span.size),
                 type = tensors[0].scalar_type()](const TensorCall& call, const Context& context,
                                                  size_t) {
      return reduction(call, context, CallKind::kAllReduce, type, {data, bytes}, {data, bytes});
    };
  }
  return submit(std::move(call), options);
}

Handle ProcessGroup::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Checks check(*this, {"mpi:sparse_all_reduce", OpType::_ALLREDUCE_SPARSE});
  const at::Tensor& tensor = only(tensors);
  const ReduceOp& op = options.reduceOp;
  check.require(tensor.is_sparse(), "the tensor must be sparse, in COO layout.");
  const bool average = op.op_ == ReduceOp::AVG && !at::isIntegralType(tensor.scalar_type(), true);
  check.require(op.op_ == ReduceOp::SUM || average, "a sparse tensor takes SUM, or AVG if it is ",
                "floating-point, but got ", translate(op).name, ". Convert it with to_dense().");
  // A snapshot does not cover a sparse tensor.
  TensorCall call{check.kind, tensor.device(), {tensor.detach().clone()}, tensors};
  const auto sum = std::make_shared<SparseSum>();
  call.op = op;
  call.description = inputs_and_op_agree;
  call.part = [sum](auto&&... arguments) { return sum->part(arguments...); };
  call.parts = SparseSum::kParts;
  call.after_parts = [sum](auto&&... arguments) { sum->add_up(arguments...); };
  return submit(std::move(call), options);
}

Handle ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const Checks check(*this, {"mpi:reduce", OpType::REDUCE}, options.rootRank);
  TensorCall call = reducing(check, options.reduceOp, {only(tensors)}, tensors, check.is_root());
  call.part = reduce_in_place;
  return submit(std::move(call), options);
}

Handle ProcessGroup::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const Checks check(*this, {"mpi:reduce_scatter", OpType::REDUCE_SCATTER});
  TensorCall call = reducing(check, options.reduceOp, only(inputs), {only(outputs)});
  check.list(call.inputs, outputs[0]);
  call.part = reduce_and_scatter;
  return submit(std::move(call), options);
}

Handle ProcessGroup::reduce_scatter_flat(Tensors outputs, Tensors inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const Checks check(*this, {"mpi:reduce_scatter", OpType::_REDUCE_SCATTER_BASE});
  check.paired(outputs, inputs);
  TensorCall call = reducing(check, options.reduceOp, std::move(inputs), std::move(outputs));
  for (size_t i = 0; i < call.inputs.size(); ++i)
    check.holds("the input", call.inputs[i], getSize(), "each rank's output", call.outputs[i]);
  call.part = reduce_and_scatter;
  call.parts = call.inputs.size();
  return submit(std::move(call), options);
}

}  // namespace pytorch_mpi
