// What the kernel knows of this process's TCP connections. MPI does not say which are its own, so
// they are known by their traffic.
#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <map>
#include <vector>

namespace pytorch_mpi {

class TcpMeter {
 public:
  // The amounts count from the meter's making.
  struct Reading {
    int socket;
    uint64_t bytes_sent;
    uint64_t bytes_received;
    double seconds_sending;      // For which it had data, and the receiver had room.
    double shortest_round_trip;  // In seconds.
  };

  std::vector<Reading> read() const {
    std::vector<Reading> readings;
    for (const auto& [socket, now] : connections()) {
      const auto found = before_.find(socket);
      const bool is_same =
          found != before_.end() && found->second.tcpi_bytes_acked <= now.tcpi_bytes_acked;
      const tcp_info before = is_same ? found->second : tcp_info{};
      readings.push_back({socket, now.tcpi_bytes_acked - before.tcpi_bytes_acked,
                          now.tcpi_bytes_received - before.tcpi_bytes_received,
                          (sending(now) - sending(before)) * 1e-6, now.tcpi_min_rtt * 1e-6});
    }
    return readings;
  }

 private:
  static double sending(const tcp_info& info) {
    return info.tcpi_busy_time - info.tcpi_rwnd_limited;
  }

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
