// What this process hears from its launcher. Set both ways up before MPI starts.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "torch/process/exit.hpp"

namespace pytorch_mpi::launcher {

inline std::string& stopping_socket = *new std::string;
inline bool has_placeholder = false;

// Whether `pytorch-mpi run` has been told to stop, which is while that abstract socket is bound.
// Other ranks may then be saving, so a rank that exits or fails must not end them.
inline bool is_job_stopping() {
  if (stopping_socket.empty()) return false;
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = stopping_socket.copy(address.sun_path, sizeof address.sun_path);
  const int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool is_bound = ::connect(probe, reinterpret_cast<sockaddr*>(&address),
                                  offsetof(sockaddr_un, sun_path) + length) == 0;
  close(probe);
  return is_bound;
}

// Ranks that save their work together still need their relays. But a poll would abort a job in
// which some have died of the signal, while another is saving.
inline bool may_relay() {
  if (!is_job_stopping()) return true;
  static std::once_flag have_those_died;
  std::call_once(have_those_died, [] { std::this_thread::sleep_for(Duration(500)); });
  return !runtime::has_peer_hung_up();
}

// For a worker that has taken a placeholder's rank: mpirun ends only the placeholder, which holds
// the other end of this pipe.
inline void exit_when_closed(int pipe) {
  has_placeholder = true;
  std::thread([pipe] {
    for (pollfd hang_up{pipe, 0, 0}; poll(&hang_up, 1, -1) < 0;) {
    }
    if (!session.gate.is_closed())
      process_exit::end_job(1, "another rank has failed, or its host is lost");
  }).detach();
}

}  // namespace pytorch_mpi::launcher
