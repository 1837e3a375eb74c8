// A collective's way into the engine.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>

#include "executor/executor.hpp"

namespace pytorch_mpi {

struct Context {
  // Takes a call and its copies, in place of the executor.
  using Deferral = std::function<void(Call, CopyPlan)>;

  const Members& members;
  const Topology& topology;
  Executor& executor;
  DeviceMemory* device;
  Duration timeout;
  Origin origin;
  bool may_saturate_float8;
  std::set<std::string>* logged;  // The choices so far, or null to log none.
  const Deferral* defer = nullptr;

  int rank() const { return members.rank(); }
  int size() const { return members.size(); }

  void run(Call call) const;
  // Leaves it to the caller to have the executor finish. `call` must last until then.
  void start(Call& call) const;
  // Every rank's text, of any length.
  std::vector<std::string> all_gather_text(CallKind kind, std::string text) const;
};

// PyTorch's numbers for types are stable, since saved files hold them. A complex type counts as
// that of its parts, because versions of PyTorch differ in which calls they hand over as reals.
// Only a product tells the two apart.
inline uint8_t type_code(const at::Tensor& tensor, Operation operation = Operation::kNone) {
  const c10::ScalarType type = tensor.scalar_type();
  return static_cast<uint8_t>(operation == Operation::kProduct ? type : c10::toRealValueType(type));
}
inline size_t word_bytes(uint8_t code) {
  return code == Signature::kNoType ? 1 : c10::elementSize(static_cast<c10::ScalarType>(code));
}
std::string name_type(uint8_t code);

}  // namespace pytorch_mpi
