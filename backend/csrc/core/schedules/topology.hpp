// How a group's ranks are connected. All of them hold the same value, so they choose alike.
#pragma once

#include <cstddef>

#include "core/base/compression.hpp"
#include "core/base/machine_map.hpp"

namespace pytorch_mpi {

struct Topology {
  MachineMap machine_map;
  // Whether shared-memory queues carry the collectives. Otherwise MPI does.
  bool shares_memory;
  // The most that the transport takes in one message.
  size_t largest_piece;
  // In bytes a second, of the slowest link between two machines. Zero on one machine.
  double link_rate = 0;
  Compression compression = Compression::kOff;
  // In seconds, one way, of the link on which it is longest.
  double link_delay = 0;

  // Whether several ranks can send through one port. Two ranks cannot.
  bool crosses_a_switch() const { return machine_map.size() > 2 && machine_map.machines() > 1; }
};

}  // namespace pytorch_mpi
