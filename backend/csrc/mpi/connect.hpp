// The making of a group.
#pragma once

#include "comm/channels.hpp"

namespace pytorch_mpi {

// What this rank brings to a group.
struct GroupOptions {
  std::optional<size_t> chunk_bytes;
  bool direct_device_path;
  Compression compression;
  bool saturates_float8;
};

struct MpiChannels : Channels {
  std::vector<int> addresses;       // Each rank's number for the group, which it never gives again.
  bool all_saturate_float8 = true;  // Ranks must round alike.
};

// Only the listed ranks call this.
std::shared_ptr<MpiChannels> connect(const std::vector<int>& world_ranks,
                                     const GroupOptions& options, Duration timeout);

}  // namespace pytorch_mpi
