// Measures the links between a group's machines, and the codec that must keep up with them.
#pragma once

#include "core/schedules/topology.hpp"
#include "mpi/handshake.hpp"
#include "mpi/transport.hpp"

namespace pytorch_mpi {

// Of the links round the ring of machines. Every member must call it, while `transport` is idle,
// and gets the same figures.
Speeds measure_speeds(Handshake& handshake, Members& members, const MachineMap& machine_map,
                      MpiTransport& transport, Duration timeout);

}  // namespace pytorch_mpi
