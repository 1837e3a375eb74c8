// How a group's ranks are connected. All of them hold the same value, so they choose alike.
#pragma once

#include <cstddef>

#include "core/base/compression.hpp"
#include "core/base/machine_map.hpp"

namespace pytorch_mpi {

// Between machines, and each at its worst. All rates are in bytes a second.
struct Speeds {
  double rate = 0;   // With all links in use. It is zero until it has been measured.
  double delay = 0;  // In seconds, one way.
  int links = 1;     // The TCP connections that share this rate. RDMA has none.
  double codec_rate = 0;
  // Whether two ranks have a TCP link that is faster than their cores. It then pays to save the
  // cores' work, and not to keep the link full: they swap one long piece at a time, in *lockstep*.
  bool outruns_cores = false;
};

inline Speeds slowest_of(const std::vector<Speeds>& all) {
  Speeds slowest = all.at(0);
  for (const Speeds& each : all) {
    slowest = {std::min(slowest.rate, each.rate), std::max(slowest.delay, each.delay),
               std::min(slowest.links, each.links), std::min(slowest.codec_rate, each.codec_rate),
               slowest.outruns_cores && each.outruns_cores};
  }
  return slowest;
}

// Unless the user sets a limit.
constexpr size_t kLargestPiece = 512 << 10, kLargestPieceInLockstep = 2 << 20;

struct Topology {
  MachineMap machine_map;
  // Whether shared-memory queues carry the collectives. Otherwise MPI does.
  bool shares_memory;
  // The most that the transport takes in one message.
  size_t largest_piece;
  Speeds speeds{};  // As they are by default, on one machine.
  Compression compression = Compression::kOff;
  // Whether cables join the machines in place of a switch. Their ring then follows those.
  bool is_cabled = false;

  // Whether several ranks can send through one port. Two ranks cannot.
  bool crosses_a_switch() const { return machine_map.size() > 2 && machine_map.machines() > 1; }
};

}  // namespace pytorch_mpi
