// A call on tensors, checked and ready to run on any thread.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "core/base/errors.hpp"
#include "core/transports/transport.hpp"
#include "torch/calls/types.hpp"
#include "torch/devices/staging.hpp"

namespace pytorch_mpi {

// A call with its shapes, for TORCH_DISTRIBUTED_DEBUG=DETAIL.
struct Description {
  std::string text;  // The same on every rank.
  // Where sizes may differ between ranks: bytes to and from each.
  std::vector<size_t> sent{};
  std::vector<size_t> received{};
};

struct CallType {
  const char* title;  // As the profiler shows it.
  c10d::OpType type;
  bool stacks_outputs = false;  // Whether its future holds them as one tensor, as NCCL's does.

  const char* name() const { return title + sizeof "mpi:" - 1; }
};

struct Context {
  const Members& members;
  bool saturates_float8;
  Staging& staging;

  int rank() const { return members.rank(); }
  int size() const { return members.size(); }
};

struct TensorCall {
  CallType kind;
  c10::Device device;
  Tensors inputs{};  // Empty for an all-reduce, which reads its outputs.
  Tensors outputs{};
  bool writes_outputs = true;  // In a call with a root, not every rank does.
  int root = Signature::kNoRoot;
  // A collective consists of *parts*. Each is one call of the engine, and is made when the one
  // before has finished.
  std::function<Call(const TensorCall&, const Context&, size_t index)> part{};
  size_t parts = 1;
  c10d::ReduceOp op{};  // Here, since a function that captured it would need an allocation.
  std::function<void(const TensorCall&, const Context&)> after_parts{};
  std::function<Description(const TensorCall&)> description{};  // If not the shapes that it reads.
  // Its one part is so short that the caller may try it at once, and does not look at the tensors.
  bool is_small = false;

  const Tensors& tensors_read() const {
    return kind.type == c10d::OpType::ALLREDUCE ? outputs : inputs;
  }
};

// Two parts that give all ranks each other's text, of any length.
struct TextGather {
  static constexpr size_t kParts = 2;
  Call part(CallKind kind, const Context& context, size_t index);

  std::string own;
  std::vector<std::string> all;
  std::vector<uint64_t> lengths;
};

// For TORCH_DISTRIBUTED_DEBUG=DETAIL, the ranks first compare their calls. Unlike the check that is
// always on, this compares shapes too, and leaves the group usable.
void compare_first(TensorCall& call);

inline std::string type_name(const at::Tensor& tensor) {
  return name_type(static_cast<uint8_t>(tensor.scalar_type()));
}
// "float32[2, 3], int64[4]".
std::string describe(const Tensors& tensors);

}  // namespace pytorch_mpi
