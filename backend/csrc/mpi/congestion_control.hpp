// Takes MPI's TCP connections off BBR.
//
// BBR all but stops each connection for 200 ms in every ten seconds, to measure its round trip. A
// collective waits for all of its connections, so on four hosts those pauses add up to a quarter of
// the time.
#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <string_view>

namespace pytorch_mpi {

// Any other choice stands, and so does one that a route has locked.
inline void leave_bbr(int socket) {
  char current[16] = {};
  socklen_t bytes = sizeof current - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, current, &bytes);
  if (std::string_view(current, 3) != "bbr") return;
  // Every kernel has Reno, and allows it to every user.
  for (const std::string_view name : {"cubic", "reno"}) {
    if (setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0) return;
  }
}

}  // namespace pytorch_mpi
