// Element-wise reduction of host memory.
#pragma once

#include <optional>

#include "base/call.hpp"

namespace c10 {
enum class ScalarType : int8_t;
}

namespace pytorch_mpi {

// float8_e4m3fn has no infinity. Its overflow gives NaN in older versions of PyTorch, and the
// largest value in newer ones.
bool pytorch_saturates_float8();

// Empty where the operation has no meaning for the type.
std::optional<Kernel> find_kernel(c10::ScalarType type, Operation operation,
                                  bool may_saturate_float8 = false);

}  // namespace pytorch_mpi
