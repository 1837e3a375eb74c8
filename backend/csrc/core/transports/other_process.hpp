// Reads another process's memory in one copy, by Linux's cross-memory attach.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <random>

#include "core/base/memory.hpp"

namespace pytorch_mpi {

// Returns whether all of `to` was filled, and if not, sets errno.
inline bool read_from(pid_t process, const std::byte* address, Span to) {
  const iovec local{to.data, to.size}, remote{const_cast<std::byte*>(address), to.size};
  errno = EFAULT;  // For a read that ends early.
  return process_vm_readv(process, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(to.size);
}

// What a peer needs to find out whether it can read this process. The system may forbid that, and
// in another container the same number means another process.
struct ProcessCard {
  pid_t process;
  uint64_t token;
  const uint64_t* token_address;

  static ProcessCard own() {
    static const uint64_t token = [] {
      std::random_device random;
      return std::uniform_int_distribution<uint64_t>()(random);
    }();
    return {getpid(), token, &token};
  }

  bool is_readable() const {
    uint64_t found = 0;
    return read_from(process, reinterpret_cast<const std::byte*>(token_address),
                     {reinterpret_cast<std::byte*>(&found), sizeof found}) &&
           found == token;
  }
};

}  // namespace pytorch_mpi
