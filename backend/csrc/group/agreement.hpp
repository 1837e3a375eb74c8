// The check that TORCH_DISTRIBUTED_DEBUG=DETAIL makes before each collective. Unlike the one that
// is always on, it compares shapes too, and leaves the group usable.
#pragma once

#include <optional>

#include "group/collective.hpp"

namespace pytorch_mpi {

// How the ranks' calls differ, if they do. All ranks get the same answer.
std::optional<std::string> find_disagreement(Context& context, const Collective& call);

}  // namespace pytorch_mpi
