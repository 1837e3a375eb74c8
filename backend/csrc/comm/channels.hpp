// All that connects the ranks of one group.
#pragma once

#include "core/base/waiting.hpp"
#include "core/schedules/topology.hpp"
#include "core/transports/transport.hpp"

namespace pytorch_mpi {

struct Channels {
  std::unique_ptr<Members> members;
  Topology topology{};
  std::unique_ptr<Transport> for_collectives;
  std::unique_ptr<Transport> for_transfers;
};

}  // namespace pytorch_mpi
