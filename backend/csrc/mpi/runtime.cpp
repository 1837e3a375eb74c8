#include "mpi/runtime.hpp"

#include <poll.h>
#include <pthread.h>

#include "core/transports/transport.hpp"
#include "mpi/congestion_control.hpp"
#include "mpi/notes.hpp"
#include "mpi/tcp_meter.hpp"

#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace pytorch_mpi::runtime {
namespace {

std::atomic<int> next_address{notes::kFirstAddress};
int largest_tag = 32767;
bool we_started_mpi = false;

void post_goodbyes() {
  for (int peer = 0; peer < session.size; ++peer) notes::post(peer, notes::kGoodbyeTag, "");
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
    we_started_mpi = true;
  }
  if (thread_level == MPI_THREAD_MULTIPLE) return;
  throw CommunicationError(
      we_started_mpi
          ? "This MPI library lacks MPI_THREAD_MULTIPLE, which the mpi backend needs. Use an MPI "
            "that was built with thread support."
          : "MPI was started with less than MPI_THREAD_MULTIPLE, which the mpi backend needs. "
            "With mpi4py, leave mpi4py.rc.thread_level at \"multiple\".");
}

// Every release must begin with these very calls, so that it gets as far as compare_protocols().
void learn_about_the_job() {
  check(MPI_Comm_dup(MPI_COMM_WORLD, &session.world), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(session.world, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check(MPI_Comm_rank(session.world, &session.rank), "MPI_Comm_rank");
  check(MPI_Comm_size(session.world, &session.size), "MPI_Comm_size");
  session.exited.assign(session.size, false);

  int* tag_bound = nullptr;
  int found = 0;
  check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &tag_bound, &found), "MPI_Comm_get_attr");
  if (found) largest_tag = *tag_bound;

  MPI_Comm machine;
  int ranks_here = 0;
  check(MPI_Comm_split_type(session.world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
        "MPI_Comm_split_type");
  check(MPI_Comm_size(machine, &ranks_here), "MPI_Comm_size");
  session.ranks_on_this_machine.resize(ranks_here);
  check(MPI_Allgather(&session.rank, 1, MPI_INT, session.ranks_on_this_machine.data(), 1, MPI_INT,
                      machine),
        "MPI_Allgather");
  check(MPI_Comm_free(&machine), "MPI_Comm_free");
}

// Returns why the job cannot run, if it cannot. The first release has protocol 1, and does not
// announce it: its first note is empty.
std::string compare_protocols() {
  const std::string own = std::to_string(kWireProtocol);
  for (int peer = 0; peer < session.size; ++peer) notes::post(peer, notes::kProtocolTag, own);
  std::string refusal;
  for (int peer = 0; peer < session.size; ++peer) {
    std::optional<notes::Note> note;
    wait_until([&] { return (note = notes::take(peer, MPI_ANY_TAG)).has_value(); });
    if (note->content == own || !refusal.empty()) continue;
    refusal = "The pytorch-mpi of " + name_ranks({peer}) + " has wire protocol " +
              (note->content.empty() ? "1" : note->content) + ", and that of " +
              name_ranks({session.rank}) + " has " + own + ".";
  }
  wait_until([] { return notes::have_left(notes::kProtocolTag); });
  return refusal;
}

// MPI_Finalize deletes the attributes of MPI_COMM_SELF before anything else.
void install_hooks(void (*before_finalize)()) {
  const auto on_delete = [](MPI_Comm, int, void* hook, void*) {
    reinterpret_cast<void (*)()>(hook)();
    return MPI_SUCCESS;
  };
  int key = 0;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, reinterpret_cast<void*>(before_finalize)),
        "MPI_Comm_set_attr");
  pthread_atfork(nullptr, nullptr, [] {
    session.is_forked_child = true;
    session.gate.close();
  });
}

}  // namespace

void start(void (*before_finalize)()) {
  if (!session.refusal.empty()) throw ProtocolMismatch(session.refusal);
  initialize_mpi();
  const TcpMeter meter;
  learn_about_the_job();
  session.refusal = compare_protocols();
  for (const TcpMeter::Reading& connection : meter.read()) {
    if (!connection.bytes_received) continue;
    session.sockets.push_back(connection.socket);
    if (session.size > 2) leave_bbr(connection.socket);
  }
  if (!session.refusal.empty()) throw ProtocolMismatch(session.refusal);
  check(MPI_Comm_dup(session.world, &session.for_collectives), "MPI_Comm_dup");
  check(MPI_Comm_dup(session.world, &session.for_transfers), "MPI_Comm_dup");
  check(MPI_Comm_dup(session.world, &session.for_relays), "MPI_Comm_dup");
  install_hooks(before_finalize);
  session.has_started = true;
}

int new_address(int tags_for_an_address) {
  const int address = next_address++;
  if (address < largest_tag / tags_for_an_address) return address;
  throw CommunicationError("this MPI has tags for only " + std::to_string(address) +
                           " groups in one process. Make each group once, and reuse it.");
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
  const std::lock_guard lock(session.exited_mutex);
  if (!session.exited[world_rank] && notes::take(world_rank, notes::kGoodbyeTag)) {
    session.exited[world_rank] = true;
  }
  return session.exited[world_rank];
}

bool has_peer_hung_up() {
  std::vector<pollfd> sockets;
  for (const int socket : session.sockets) sockets.push_back({socket, POLLRDHUP, 0});
  poll(sockets.data(), sockets.size(), 0);
  return std::any_of(sockets.begin(), sockets.end(),
                     [](const pollfd& socket) { return socket.revents & POLLRDHUP; });
}

Gate::Pass require_mpi() {
  if (auto pass = session.gate.enter()) return pass;
  if (session.is_forked_child) {
    throw CommunicationError(
        "A forked process cannot use its parent's MPI. Communicate from the process that the "
        "launcher started, not from a DataLoader worker or another child.");
  }
  throw CommunicationError("MPI has been finalized. Remove the call to MPI.Finalize().");
}

void say_goodbye() {
  const auto pass = session.gate.enter();
  if (!pass || !session.has_started) return;
  post_goodbyes();
  for (Backoff backoff; !notes::have_left(notes::kGoodbyeTag) && backoff.waited() < Duration(1000);)
    backoff.pause();
}

// This rank stays until all have finished, since messages that it has sent may still need its help.
void disconnect() {
  post_goodbyes();
  for (int peer = 0; peer < session.size; ++peer) wait_until([&] { return has_exited(peer); });
  wait_until([] { return notes::have_left(notes::kGoodbyeTag); });
  // UCX warns of messages that nobody has received.
  while (notes::take(MPI_ANY_SOURCE, MPI_ANY_TAG)) {
  }
  wait_until([] { return session.gate.close_if_empty(); });
}

void finalize(bool even_if_joined) {
  if (!session.gate.is_closed() && (we_started_mpi || even_if_joined)) MPI_Finalize();
}

void abort_job(int status) {
  if (session.has_started && !session.gate.is_closed()) MPI_Abort(MPI_COMM_WORLD, status);
}

}  // namespace pytorch_mpi::runtime
