// The start and end of MPI in this process.
#pragma once

#include <mpi.h>

#include <mutex>

#include "comm/gate.hpp"
#include "core/base/errors.hpp"
#include "core/base/waiting.hpp"

namespace pytorch_mpi {

// Only runtime.cpp changes it.
struct Session {
  // Private copies of MPI_COMM_WORLD. All groups share them, and tell their messages apart by tag.
  MPI_Comm world = MPI_COMM_NULL;  // For notes.
  MPI_Comm for_collectives = MPI_COMM_NULL;
  MPI_Comm for_transfers = MPI_COMM_NULL;
  MPI_Comm for_relays = MPI_COMM_NULL;
  int rank = 0, size = 1;
  std::vector<int> ranks_on_this_machine{0};
  std::vector<int> sockets;  // Of TCP, if that carries MPI. There is one to each other host.
  std::string refusal;
  std::atomic<bool> has_started{false};
  bool is_forked_child = false;
  Gate gate;  // Held around all use of MPI. A rank says goodbye only when none is held.
  std::mutex exited_mutex;
  std::vector<bool> exited;
};

// Never destroyed: exit handlers and detached threads outlive static objects.
inline Session& session = *new Session;

namespace runtime {

struct ProtocolMismatch : CommunicationError {
  using CommunicationError::CommunicationError;
};

// Starts MPI, or joins the MPI that another library started. Every rank must call it. MPI_Finalize,
// whoever calls it, first calls `before_finalize`, which must call disconnect() if it returns.
void start(void (*before_finalize)());

// A number for a new group's tags, never given before, so stray messages reach no later group.
int new_address(int tags_for_an_address);
bool supports_cuda();

// Throws MPI's own description of a failed call.
void check(int code, const char* call);

// Whether that rank's program has ended. It starts nothing new from then on.
bool has_exited(int world_rank);

// Whether a peer has closed its TCP connection. Open MPI 5 aborts the job once it notices.
bool has_peer_hung_up();

// A pass of the gate, or an error that says why there is none.
Gate::Pass require_mpi();

// Set it once the program has ended. Its last sends are then no longer held back.
inline std::atomic<bool> is_exiting{false};
// Ranks that still wait for this one learn that it is in vain. It waits a second at most.
void say_goodbye();
// Says goodbye, waits for every rank's, and closes the gate.
void disconnect();
// Unless `even_if_joined`, it leaves that to another library which has started MPI.
void finalize(bool even_if_joined);
// Asks MPI to stop every rank, if it is running.
void abort_job(int status);

}  // namespace runtime
}  // namespace pytorch_mpi
