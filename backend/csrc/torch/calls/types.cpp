#include "torch/calls/types.hpp"

#include <cmath>

#include "core/kernels/kernels.hpp"

namespace pytorch_mpi {
namespace {

std::optional<ElementType> element_type(c10::ScalarType type, bool saturates_float8) {
  using Type = c10::ScalarType;
  using Element = ElementType;
  // clang-format off
  switch (type) {
    case Type::Half:            return Element::kFloat16;
    case Type::BFloat16:        return Element::kBfloat16;
    case Type::Float:           return Element::kFloat32;
    case Type::Double:          return Element::kFloat64;
    case Type::ComplexHalf:     return Element::kComplex32;
    case Type::ComplexFloat:    return Element::kComplex64;
    case Type::ComplexDouble:   return Element::kComplex128;
    case Type::Float8_e4m3fn:   return saturates_float8 ? Element::kE4M3Saturating : Element::kE4M3;
    case Type::Float8_e4m3fnuz: return Element::kE4M3Fnuz;
    case Type::Float8_e5m2:     return Element::kE5M2;
    case Type::Float8_e5m2fnuz: return Element::kE5M2Fnuz;
    case Type::Char:            return Element::kInt8;
    case Type::Short:           return Element::kInt16;
    case Type::Int:             return Element::kInt32;
    case Type::Long:            return Element::kInt64;
    case Type::Byte:            return Element::kUint8;
    case Type::UInt16:          return Element::kUint16;
    case Type::UInt32:          return Element::kUint32;
    case Type::UInt64:          return Element::kUint64;
    case Type::Bool:            return Element::kBool;
    default:                    return std::nullopt;
  }
  // clang-format on
}

}  // namespace

bool pytorch_saturates_float8() {
  return !std::isnan(static_cast<float>(c10::Float8_e4m3fn(std::numeric_limits<float>::max())));
}

std::optional<Kernel> kernel_for(c10::ScalarType type, Operation operation, bool saturates_float8) {
  const std::optional<ElementType> element = element_type(type, saturates_float8);
  return element ? find_kernel(*element, operation) : std::nullopt;
}

// A peer with a newer PyTorch may have a type that this one lacks.
std::string name_type(uint8_t code) {
  if (code >= static_cast<uint8_t>(c10::ScalarType::Undefined))
    return "type " + std::to_string(code);
  try {
    return std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first);
  } catch (const std::exception&) {
    return c10::toString(static_cast<c10::ScalarType>(code));
  }
}

}  // namespace pytorch_mpi
