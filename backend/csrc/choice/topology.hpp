// How a group's ranks are connected. All of them hold the same value, so they choose alike.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace pytorch_mpi {

struct Topology {
  // For each rank, a number that it shares with the ranks of its machine.
  std::vector<int> machines;
  // Whether shared-memory queues carry the collectives. Otherwise MPI does.
  bool shares_memory;
  // The most that the transport takes in one message.
  size_t largest_piece;

  int size() const { return static_cast<int>(machines.size()); }
  bool is_one_machine() const {
    return std::count(machines.begin(), machines.end(), machines[0]) == size();
  }
};

}  // namespace pytorch_mpi
