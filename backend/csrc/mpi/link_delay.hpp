// Finds a link's delay from the kernel's own record of a TCP connection's round trips.
//
// Ranks that timed an echo would also time their waits for a core, which can be ten times as long.
#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <map>

namespace pytorch_mpi {

// MPI does not say which connection it uses, so this takes the one that has sent the most.
class DelayMeter {
 public:
  // In seconds, one way. It is zero unless TCP has carried `least_bytes` since the constructor, as
  // with RDMA, whose delay is too short to matter.
  double read(uint64_t least_bytes) const {
    double delay = 0;
    for (const auto& [socket, now] : connections()) {
      const auto before = before_.find(socket);
      const uint64_t earlier = before == before_.end() ? 0 : before->second.tcpi_bytes_acked;
      if (now.tcpi_bytes_acked < earlier + least_bytes) continue;
      least_bytes = now.tcpi_bytes_acked - earlier;
      delay = now.tcpi_min_rtt * 1e-6 / 2;
    }
    return delay;
  }

 private:
  static std::map<int, tcp_info> connections() {
    std::map<int, tcp_info> found;
    std::error_code without_proc;
    for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", without_proc)) {
      const int descriptor = std::stoi(file.path().filename());
      tcp_info info{};
      socklen_t bytes = sizeof info;
      if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0)
        found[descriptor] = info;
    }
    return found;
  }

  const std::map<int, tcp_info> before_ = connections();
};

}  // namespace pytorch_mpi
