#include "mpi/runtime.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <vector>

#include "mpi/notes.hpp"
#include "transports/transport.hpp"

#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace pytorch_mpi::runtime {
namespace {

struct State {
  MPI_Comm world = MPI_COMM_NULL;
  MPI_Comm for_collectives = MPI_COMM_NULL;
  MPI_Comm for_transfers = MPI_COMM_NULL;
  std::atomic<int> next_address{notes::kFirstAddress};
  std::string refusal;
  std::string stopping_socket;
  int rank = 0;
  int size = 1;
  int largest_tag = 32767;
  std::vector<int> ranks_on_this_machine{0};
  bool we_started_mpi = false;
  bool forked = false;
  bool has_placeholder = false;
  std::atomic<bool> started{false};
  std::atomic<bool> interpreter_gone{false};
  std::thread::id exiting_thread;
  Gate mpi_gate;
  Gate interpreter_gate;
  std::mutex exited_mutex;
  std::vector<bool> exited;
  std::mutex failure_mutex;
  std::optional<std::string> failure;
};

// Never destroyed: exit handlers and detached threads outlive static objects.
State& state = *new State;

// Open MPI 5 aborts the job when a rank polls a connection that its peer has closed. So a child
// keeps this process's open until the launcher ends the job. fork() would run libraries' handlers.
void keep_connections_open() {
  if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) != 0) return;
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  while (is_job_stopping()) sleep(1);
  _exit(0);
}

// It waits for no other rank, since some may be saving and some may have died of the signal. Those
// that wait for this one raise, and can then run their own handlers.
[[noreturn]] void leave_stopping_job(int status) {
  std::fflush(nullptr);
  try {
    if (const auto pass = state.mpi_gate.enter(); pass && state.started) {
      for (int peer = 0; peer < state.size; ++peer) notes::post(peer, notes::kGoodbyeTag, "");
      Backoff backoff;
      while (!notes::have_left(notes::kGoodbyeTag) && backoff.waited() < Duration(1000))
        backoff.pause();
    }
  } catch (const std::exception& error) {
    log(error.what());
  }
  keep_connections_open();
  _exit(status);
}

[[noreturn]] void end_job(int status, const std::string& cause) {
  if (is_job_stopping()) leave_stopping_job(status);
  log(cause + "; ending the job");
  std::fflush(nullptr);
  // mpirun would stop the other ranks on a plain exit too, but srun would not. A worker must
  // be the first to go, so that its launcher blames the right one.
  if (state.started && !state.mpi_gate.is_closed() && !state.has_placeholder)
    MPI_Abort(MPI_COMM_WORLD, status);
  _exit(status);
}

template <typename Condition>
void wait_until(Condition holds) {
  for (Backoff backoff; !holds();) backoff.pause();
}

// Ranks that still wait for this one learn that it is in vain. This one stays until all have
// finished, since messages that it has sent may still need its help to arrive.
void exchange_goodbyes() {
  for (int peer = 0; peer < state.size; ++peer) notes::post(peer, notes::kGoodbyeTag, "");
  for (int peer = 0; peer < state.size; ++peer) wait_until([&] { return has_exited(peer); });
  wait_until([] { return notes::have_left(notes::kGoodbyeTag); });
  // UCX warns of messages that nobody has received.
  while (notes::take(MPI_ANY_SOURCE, MPI_ANY_TAG)) {
  }
}

// MPI_Finalize calls this first, whoever called it.
int before_finalize(MPI_Comm, int, void*, void*) {
  if (state.interpreter_gate.is_closed()) state.interpreter_gone = true;
  const auto mpi_is_unused = [] { return state.mpi_gate.is_empty(); };
  try {
    wait_until(mpi_is_unused);
    check_for_unheard_failures();
    if (why_success_is_forbidden()) end_job(1, "a call has failed");
    // mpi4py finalizes as Python exits, and the status is not known yet.
    if (state.interpreter_gone && state.size > 1 && is_job_stopping()) leave_stopping_job(1);
    exchange_goodbyes();
  } catch (const std::exception& error) {
    end_job(1, error.what());
  }
  state.mpi_gate.close();
  wait_until(mpi_is_unused);
  return MPI_SUCCESS;
}

// Python's atexit is not told the exit status; on_exit is.
void on_process_exit(int status, void*) {
  if (state.forked || state.mpi_gate.is_closed()) return;
  status &= 0xff;
  if (status != 0 && state.size > 1) {
    end_job(status, "exited with status " + std::to_string(status));
  }
  if (state.size > 1 && is_job_stopping()) {
    wait_until([] { return state.mpi_gate.is_empty(); });
    check_for_unheard_failures();
    leave_stopping_job(why_success_is_forbidden() ? 1 : 0);
  }
  if (state.we_started_mpi) MPI_Finalize();
}

void initialize_mpi() {
  int initialized = 0, finalized = 0, thread_level = 0;
  check(MPI_Finalized(&finalized), "MPI_Finalized");
  if (finalized) {
    throw CommunicationError(
        "MPI has been finalized and cannot start again. Remove the call to MPI.Finalize().");
  }
  check(MPI_Initialized(&initialized), "MPI_Initialized");
  if (initialized) {
    check(MPI_Query_thread(&thread_level), "MPI_Query_thread");
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level), "MPI_Init_thread");
    state.we_started_mpi = true;
  }
  if (thread_level == MPI_THREAD_MULTIPLE) return;
  throw CommunicationError(
      state.we_started_mpi
          ? "This MPI library lacks MPI_THREAD_MULTIPLE, which the mpi backend needs. Use an MPI "
            "that was built with thread support."
          : "MPI was started with less than MPI_THREAD_MULTIPLE, which the mpi backend needs. "
            "With mpi4py, leave mpi4py.rc.thread_level at \"multiple\".");
}

// Every release must begin with these very calls, so that it gets as far as compare_protocols().
void learn_about_the_job() {
  check(MPI_Comm_dup(MPI_COMM_WORLD, &state.world), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(state.world, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check(MPI_Comm_rank(state.world, &state.rank), "MPI_Comm_rank");
  check(MPI_Comm_size(state.world, &state.size), "MPI_Comm_size");
  state.exited.assign(state.size, false);

  int* largest_tag = nullptr;
  int found = 0;
  check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &found), "MPI_Comm_get_attr");
  if (found) state.largest_tag = *largest_tag;

  MPI_Comm machine;
  int ranks_here = 0;
  check(MPI_Comm_split_type(state.world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
        "MPI_Comm_split_type");
  check(MPI_Comm_size(machine, &ranks_here), "MPI_Comm_size");
  state.ranks_on_this_machine.resize(ranks_here);
  check(MPI_Allgather(&state.rank, 1, MPI_INT, state.ranks_on_this_machine.data(), 1, MPI_INT,
                      machine),
        "MPI_Allgather");
  check(MPI_Comm_free(&machine), "MPI_Comm_free");
}

// Returns why the job cannot run, if it cannot. The first release has protocol 1, and does not
// announce it: its first note is empty.
std::string compare_protocols() {
  const std::string own = std::to_string(kWireProtocol);
  for (int peer = 0; peer < state.size; ++peer) notes::post(peer, notes::kProtocolTag, own);
  std::string refusal;
  for (int peer = 0; peer < state.size; ++peer) {
    std::optional<notes::Note> note;
    wait_until([&] { return (note = notes::take(peer, MPI_ANY_TAG)).has_value(); });
    if (note->content == own || !refusal.empty()) continue;
    refusal = "The pytorch-mpi of " + name_ranks({peer}) + " has wire protocol " +
              (note->content.empty() ? "1" : note->content) + ", and that of " +
              name_ranks({state.rank}) + " has " + own +
              ". Build pytorch-mpi from one version of mpiforge for all hosts. Their versions of "
              "PyTorch may differ.";
  }
  wait_until([] { return notes::have_left(notes::kProtocolTag); });
  return refusal;
}

void install_exit_hooks() {
  int key = 0;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
  on_exit(on_process_exit, nullptr);
  pthread_atfork(nullptr, nullptr, [] {
    state.forked = true;
    state.mpi_gate.close();
  });
}

}  // namespace

void start(Duration timeout) {
  if (!state.refusal.empty()) throw CommunicationError(state.refusal);
  if (state.started) return;
  // MPI_Init cannot be interrupted, so a rank that gives up on it has to exit.
  std::promise<void> returned;
  std::thread([timeout, returned = returned.get_future()] {
    for (Stopwatch stopwatch; stopwatch.tick() < bounded(timeout);) {
      if (returned.wait_for(Stopwatch::kLongestNap) == std::future_status::ready) return;
    }
    end_job(1, "timed out after " + in_seconds(timeout) +
                   " waiting for every rank to call init_process_group");
  }).detach();

  initialize_mpi();
  learn_about_the_job();
  state.refusal = compare_protocols();
  if (!state.refusal.empty()) throw CommunicationError(state.refusal);
  check(MPI_Comm_dup(state.world, &state.for_collectives), "MPI_Comm_dup");
  check(MPI_Comm_dup(state.world, &state.for_transfers), "MPI_Comm_dup");
  install_exit_hooks();
  state.started = true;
}

int new_address() {
  const int address = state.next_address++;
  if (address < state.largest_tag / 2) return address;
  throw CommunicationError("this MPI has tags for only " + std::to_string(address) +
                           " groups in one process. Make each group once, and reuse it.");
}

MPI_Comm for_collectives() {
  return state.for_collectives;
}
MPI_Comm for_transfers() {
  return state.for_transfers;
}
MPI_Comm world() {
  return state.world;
}
int rank() {
  return state.rank;
}
int size() {
  return state.size;
}
int machine() {
  return state.ranks_on_this_machine.front();
}
bool is_one_machine() {
  return static_cast<int>(state.ranks_on_this_machine.size()) == state.size;
}
bool is_forked_child() {
  return state.forked;
}
Gate& mpi_gate() {
  return state.mpi_gate;
}
Gate& interpreter_gate() {
  return state.interpreter_gate;
}

bool supports_cuda() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
  return MPIX_Query_cuda_support() == 1;
#elif defined(MPIX_CUDA_AWARE_SUPPORT)
  return false;
#else
  return true;  // This MPI cannot say, so the user's word stands.
#endif
}

void check(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(code, text, &length);
  throw CommunicationError(std::string(call) + " failed: " + std::string(text, length));
}

bool has_exited(int world_rank) {
  const std::lock_guard lock(state.exited_mutex);
  if (!state.exited[world_rank] && notes::take(world_rank, notes::kGoodbyeTag)) {
    state.exited[world_rank] = true;
  }
  return state.exited[world_rank];
}

Gate::Pass require_mpi() {
  if (auto pass = state.mpi_gate.enter()) return pass;
  if (state.forked) {
    throw CommunicationError(
        "A forked process cannot use its parent's MPI. Communicate from the process that the "
        "launcher started, not from a DataLoader worker or another child.");
  }
  park_if_interpreter_is_gone();
  throw CommunicationError("MPI has been finalized. Remove the call to MPI.Finalize().");
}

void prepare_for_exit() {
  if (!state.started || state.forked) return;
  state.exiting_thread = std::this_thread::get_id();
  state.interpreter_gate.close();
  // Bounded, since a callback may be waiting for a rank that will never answer.
  Backoff backoff;
  while (!state.interpreter_gate.is_empty() && backoff.waited() < Duration(1000)) backoff.pause();
  // Handlers run last in, first out: this puts ours ahead of the device runtime's.
  on_exit(on_process_exit, nullptr);
}

void park_if_interpreter_is_gone() {
  if (!state.interpreter_gone || std::this_thread::get_id() == state.exiting_thread) return;
  for (;;) pause();
}

void forbid_success(const std::string& cause) {
  const std::lock_guard lock(state.failure_mutex);
  if (state.failure) return;
  state.failure = cause;
  log(cause);
}

std::optional<std::string> why_success_is_forbidden() {
  if (state.forked) return std::nullopt;  // The mutex may have been copied locked.
  const std::lock_guard lock(state.failure_mutex);
  return state.failure;
}

void end_job_after(Duration delay, const std::string& cause) {
  if (state.forked || state.size == 1) return;
  std::thread([delay, cause] {
    std::this_thread::sleep_for(delay);
    end_job(1, cause);
  }).detach();
}

void set_stopping_socket(const std::string& name) {
  state.stopping_socket = name;
}

bool is_job_stopping() {
  if (state.stopping_socket.empty()) return false;
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = state.stopping_socket.copy(address.sun_path, sizeof address.sun_path);
  const int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool is_bound = connect(probe, reinterpret_cast<sockaddr*>(&address),
                                offsetof(sockaddr_un, sun_path) + length) == 0;
  close(probe);
  return is_bound;
}

void exit_when_closed(int pipe) {
  state.has_placeholder = true;
  std::thread([pipe] {
    for (pollfd hang_up{pipe, 0, 0}; poll(&hang_up, 1, -1) < 0;) {
    }
    if (!state.mpi_gate.is_closed()) end_job(1, "another rank has failed, or its host is lost");
  }).detach();
}

void finish(int status) {
  if (!state.started) return;
  on_process_exit(status, nullptr);
  // The exit handler of a library that started MPI, such as mpi4py, is skipped too.
  if (!state.mpi_gate.is_closed()) MPI_Finalize();
}

void log(const std::string& message) {
  const std::string who = state.started ? " rank " + std::to_string(state.rank) : "";
  std::fputs(("pytorch-mpi" + who + ": " + message + "\n").c_str(), stderr);
}

}  // namespace pytorch_mpi::runtime
