// All that connects the ranks of one group.
#pragma once

#include "choice/topology.hpp"
#include "mpi/members.hpp"
#include "settings.hpp"

namespace pytorch_mpi {

struct Connection {
  // Only the listed ranks call this.
  Connection(const std::vector<int>& world_ranks, const Settings& settings, Duration timeout);

  MpiMembers members;
  Topology topology;
  // Ranks must round alike, whatever their versions of PyTorch.
  bool all_saturate_float8 = true;
  std::unique_ptr<Transport> for_collectives;
  std::unique_ptr<Transport> for_transfers;
};

}  // namespace pytorch_mpi
