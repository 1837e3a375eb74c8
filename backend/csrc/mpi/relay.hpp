// Carries messages between hosts that have no cable between them, from neighbour to neighbour.
//
// A relay reads nothing of a message but its tag, which says where it goes. So it serves every
// group, also those that it is no member of. It holds nothing back, and needs little memory only
// because each sender waits for its receiver's acknowledgements.
#pragma once

#include <mpi.h>

#include "core/base/cabling.hpp"
#include "core/base/memory.hpp"

namespace pytorch_mpi::relay {

// For all ranks to call before they make a group. On those that relay, a thread then does so while
// the program makes no call, for as long as `may_poll` says.
void start(Cabling cabling, bool (*may_poll)());
// Null without start().
const Cabling* cabling();
bool is_on_this_rank();

// A relay's tag must hold the final one, so that MPI's largest is only so many times that.
int tags_for_each_tag();

// The rest needs a pass of session.gate.
// As MPI_Isend on one of the session's two communicators for groups, but the source that the
// receiver sees is the last relay. Messages that take the same `way` keep their order.
MPI_Request send(Span bytes, int world_rank, int tag, MPI_Comm communicator, int way);
// Passes on what has come, unless another thread is doing that.
void poll();

}  // namespace pytorch_mpi::relay
