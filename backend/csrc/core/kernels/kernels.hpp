// Element-wise reduction of host memory.
#pragma once

#include <optional>

#include "core/base/call.hpp"

namespace pytorch_mpi {

// clang-format off
enum class ElementType {
  kFloat16, kBfloat16, kFloat32, kFloat64, kComplex32, kComplex64, kComplex128,
  kE4M3, kE4M3Saturating, kE4M3Fnuz, kE5M2, kE5M2Fnuz,
  kInt8, kInt16, kInt32, kInt64, kUint8, kUint16, kUint32, kUint64, kBool,
};
// clang-format on

// Empty where the operation has no meaning for the type.
std::optional<Kernel> find_kernel(ElementType type, Operation operation);

}  // namespace pytorch_mpi
