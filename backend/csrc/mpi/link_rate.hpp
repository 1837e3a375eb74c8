// Measures the links between a group's machines.
#pragma once

#include "base/layout.hpp"
#include "mpi/meeting.hpp"

namespace pytorch_mpi {

// Returns the bytes a second of the slowest link round the ring of machines, with all of them in
// use. Every member must call it, while `transport` is idle, and gets the same figure.
double measure_link_rate(Meeting& meeting, Members& members, const Layout& layout,
                         Transport& transport, Duration timeout);

}  // namespace pytorch_mpi
