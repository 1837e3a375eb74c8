// MPI's life in this process: start-up, an orderly exit, and ending a job that has failed.
#pragma once

#include <mpi.h>

#include <optional>
#include <string>

#include "base/errors.hpp"
#include "base/waiting.hpp"
#include "mpi/gate.hpp"

namespace pytorch_mpi::runtime {

// Starts MPI, or joins the MPI that another library started. Every rank must call it.
// Throws if some rank has another wire protocol.
void start(Duration timeout);

// Private copies of MPI_COMM_WORLD. All groups share them, and tell their messages apart by tag.
MPI_Comm world();  // For notes.
MPI_Comm for_collectives();
MPI_Comm for_transfers();
// A number for a new group's tags, never given before, so stray messages reach no later group.
int new_address();

int rank();
int size();
int machine();  // The lowest rank on this one.
bool is_one_machine();
bool supports_cuda();
bool is_forked_child();

// Throws MPI's own description of a failed call.
void check(int code, const char* call);

// Whether that rank's program has ended. It starts nothing new from then on.
bool has_exited(int world_rank);

// Held around all use of MPI. A rank says goodbye only when none is held.
Gate& mpi_gate();
// A pass of mpi_gate(), or an error that says why there is none.
Gate::Pass require_mpi();

// Held while a thread of ours runs callbacks or drops tensors, either of which can take the GIL.
Gate& interpreter_gate();
// Call from Python's atexit, without the GIL.
void prepare_for_exit();
// Never returns on a thread that has no interpreter left to return to.
void park_if_interpreter_is_gone();

// From now on this process cannot exit with status 0. The first cause is kept, and logged.
void forbid_success(const std::string& cause);
std::optional<std::string> why_success_is_forbidden();
// Runs at the exit, once all collectives have ended. It may forbid success.
inline void (*check_for_unheard_failures)() = [] {};

// Ends the whole job after `delay`, unless this process has exited by then.
void end_job_after(Duration delay, const std::string& cause);

// Whether `pytorch-mpi run` has been told to stop. Other ranks may then be saving, so a rank that
// exits or fails must not end them.
bool is_job_stopping();
// That is so while this abstract socket is bound. Call before start().
void set_stopping_socket(const std::string& name);

// For a worker that has taken a placeholder's rank: mpirun ends only the placeholder, which holds
// the other end of this pipe. Call before start().
void exit_when_closed(int pipe);
// Does what exit() would, for a process that is about to skip its exit handlers.
void finish(int status);

// Writes one line to stderr, prefixed with this rank.
void log(const std::string& message);

}  // namespace pytorch_mpi::runtime
