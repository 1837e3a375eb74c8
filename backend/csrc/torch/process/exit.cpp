#include "torch/process/exit.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "mpi/relay.hpp"
#include "torch/pending_calls.hpp"
#include "torch/process/launcher.hpp"

namespace pytorch_mpi::process_exit {
namespace {

struct ExitState {
  Gate interpreter_gate;
  std::atomic<bool> is_interpreter_gone{false};
  std::thread::id exiting_thread;
  std::atomic<bool> must_fail{false};
  std::atomic<const std::string*> async_error{nullptr};
};

// Never destroyed: exit handlers and detached threads outlive static objects.
ExitState& state = *new ExitState;

// Open MPI 5 aborts the job when a rank polls a connection that its peer has closed. So a child
// keeps this process's open until the launcher ends the job. fork() would run libraries' handlers.
void keep_connections_open() {
  if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) != 0) return;
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  while (launcher::is_job_stopping()) sleep(1);
  _exit(0);
}

// The others' last messages may have to pass through this rank.
void relay_for_the_others() {
  const auto pass = session.gate.enter();
  for (int peer = 0; pass && relay::is_on_this_rank() && peer < session.size; ++peer) {
    wait_until([&] {
      return !launcher::is_job_stopping() || !launcher::may_relay() || runtime::has_exited(peer);
    });
  }
}

// Unless it relays, it waits for no other rank, since some may be saving and some may have died of
// the signal. Those that wait for this one raise, and can then run their own handlers.
[[noreturn]] void leave_stopping_job(int status) {
  std::fflush(nullptr);
  try {
    runtime::say_goodbye();
    relay_for_the_others();
  } catch (const std::exception& error) {
    log_line(error.what());
  }
  keep_connections_open();
  _exit(status);
}

bool have_all_calls_succeeded() {
  wait_until([] { return session.gate.is_empty(); });
  pending_calls::check_for_unheard_failures();
  return !state.must_fail;
}

void before_finalize() try {
  if (state.interpreter_gate.is_closed()) state.is_interpreter_gone = true;
  if (!have_all_calls_succeeded()) end_job(1, "a call has failed");
  // mpi4py finalizes as Python exits, and the status is not known yet.
  if (state.is_interpreter_gone && session.size > 1 && launcher::is_job_stopping())
    leave_stopping_job(1);
  runtime::disconnect();
} catch (const std::exception& error) {
  end_job(1, error.what());
}

// Python's atexit is not told the exit status; on_exit is.
void on_process_exit(int status, void*) {
  if (session.gate.is_closed()) return;
  status &= 0xff;
  if (session.size > 1 && status != 0) end_job(status, c10::str("exited with status ", status));
  if (session.size > 1 && launcher::is_job_stopping())
    leave_stopping_job(have_all_calls_succeeded() ? 0 : 1);
  runtime::finalize(/*even_if_joined=*/false);
}

}  // namespace

void start_mpi(Duration timeout) try {
  if (session.has_started) return;
  // MPI_Init cannot be interrupted, so a rank that gives up on it has to exit.
  std::promise<void> returned;
  std::thread([timeout, returned = returned.get_future()] {
    for (Stopwatch stopwatch; stopwatch.tick() < bounded(timeout);) {
      if (returned.wait_for(Stopwatch::kLongestNap) == std::future_status::ready) return;
    }
    end_job(1, "timed out after " + in_seconds(timeout) +
                   " waiting for every rank to call init_process_group");
  }).detach();
  runtime::start(before_finalize);
  on_exit(on_process_exit, nullptr);
} catch (const runtime::ProtocolMismatch& error) {
  throw CommunicationError(c10::str(error.what(),
                                    " Build pytorch-mpi from one version of mpiforge for all "
                                    "hosts. Their versions of PyTorch may differ."));
}

Gate::Pass require_mpi() {
  if (session.gate.is_closed() && !session.is_forked_child) park_if_interpreter_is_gone();
  return runtime::require_mpi();
}

Gate& interpreter_gate() {
  return state.interpreter_gate;
}

void prepare() {
  if (!session.has_started || session.is_forked_child) return;
  state.exiting_thread = std::this_thread::get_id();
  state.interpreter_gate.close();
  // Bounded, since a callback may be waiting for a rank that will never answer.
  Backoff backoff;
  while (!state.interpreter_gate.is_empty() && backoff.waited() < Duration(1000)) backoff.pause();
  runtime::is_exiting = true;
  // Handlers run last in, first out: this puts ours ahead of the device runtime's.
  on_exit(on_process_exit, nullptr);
}

void finish(int status) {
  if (!session.has_started) return;
  on_process_exit(status, nullptr);
  // The exit handler of a library that started MPI, such as mpi4py, is skipped too.
  runtime::finalize(/*even_if_joined=*/true);
}

void park_if_interpreter_is_gone() {
  if (!state.is_interpreter_gone || std::this_thread::get_id() == state.exiting_thread) return;
  for (;;) pause();
}

void set_failure_exit_status(const std::string& cause) {
  if (!state.must_fail.exchange(true)) log_line(cause);
}

void record_async_error(const std::exception_ptr& error) {
  if (state.async_error) return;
  state.async_error = new std::string(message_of(error));
  set_failure_exit_status(*state.async_error);
}

void throw_async_error() {
  if (!state.async_error) return;
  C10_THROW_ERROR(DistBackendError,
                  *state.async_error +
                      "\nThat call had already returned, so what the GPU has computed since "
                      "is wrong. Start again from the last checkpoint.");
}

void end_job(int status, const std::string& cause) {
  if (launcher::is_job_stopping()) leave_stopping_job(status);
  log_line(cause + "; ending the job");
  std::fflush(nullptr);
  // mpirun would stop the other ranks on a plain exit too, but srun would not. A worker must
  // be the first to go, so that its launcher blames the right one.
  if (!launcher::has_placeholder) runtime::abort_job(status);
  _exit(status);
}

void end_job_after(Duration delay, const std::string& cause) {
  if (session.is_forked_child || session.size == 1) return;
  std::thread([delay, cause] {
    std::this_thread::sleep_for(delay);
    end_job(1, cause);
  }).detach();
}

}  // namespace pytorch_mpi::process_exit
