// How this process ends: in order once its calls have, or at once with the whole job.
#pragma once

#include "torch/errors.hpp"

namespace pytorch_mpi::process_exit {

// Starts MPI, and ties its end to this process's.
void start_mpi(Duration timeout);
// As runtime::require_mpi(), for a thread that would return to Python with the error.
Gate::Pass require_mpi();

// Held while a thread runs callbacks or drops tensors for others, which can take the GIL.
Gate& interpreter_gate();
// Call from Python's atexit, without the GIL.
void prepare();
// Does what exit() would, for a process that is about to skip its exit handlers.
void finish(int status);
// Never returns on a thread that has no interpreter left to return to.
void park_if_interpreter_is_gone();

// From now on this process cannot exit with status 0. The first cause is logged.
void set_failure_exit_status(const std::string& cause);
// Does that for a call which had already returned. The program has gone on with a result that never
// came, so its next call raises.
void record_async_error(const std::exception_ptr& error);
void throw_async_error();

[[noreturn]] void end_job(int status, const std::string& cause);
// Unless this process has exited by then.
void end_job_after(Duration delay, const std::string& cause);

}  // namespace pytorch_mpi::process_exit
