// PyTorch's types of elements, as the engine needs them.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "core/base/call.hpp"

namespace pytorch_mpi {

// PyTorch's numbers for types are stable, since saved files hold them. A complex type counts as
// that of its parts, because versions of PyTorch differ in which calls they hand over as reals.
// Only a product tells the two apart.
inline uint8_t type_code(c10::ScalarType type, Operation operation = Operation::kNone) {
  return static_cast<uint8_t>(operation == Operation::kProduct ? type : c10::toRealValueType(type));
}
inline size_t word_bytes(uint8_t code) {
  return code == Signature::kNoType ? 1 : c10::elementSize(static_cast<c10::ScalarType>(code));
}
std::string name_type(uint8_t code);

// float8_e4m3fn has no infinity. Its overflow gives NaN in older versions of PyTorch, and the
// largest value in newer ones.
bool pytorch_saturates_float8();
// Empty where the operation has no meaning for the type.
std::optional<Kernel> kernel_for(c10::ScalarType type, Operation operation, bool saturates_float8);

}  // namespace pytorch_mpi
