// Element-wise reduction of host memory.
#pragma once

#include <optional>

#include "base/call.hpp"

namespace c10 {
enum class ScalarType : int8_t;
}

namespace pytorch_mpi {

// Empty where the operation has no meaning for the type.
std::optional<Kernel> find_kernel(c10::ScalarType type, Operation operation);

}  // namespace pytorch_mpi
