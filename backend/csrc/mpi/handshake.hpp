// How ranks that have no group yet tell each other things.
//
// MPI's own way to make a group can neither time out nor be left. A handshake can, and a rank that
// leaves says so. Handshakes of the same ranks are numbered, so a late rank fails in the handshake
// that the others have left, and joins them in the next.
#pragma once

#include "core/base/errors.hpp"
#include "mpi/members.hpp"

namespace pytorch_mpi {

class Handshake {
 public:
  Handshake(MpiMembers& members, Duration timeout);
  Handshake(const Handshake&) = delete;
  ~Handshake();

  // Returns every member's `own`, by rank.
  std::vector<std::string> exchange(const std::string& own);

  template <typename T>
  std::vector<T> exchange_values(const T& own) {
    std::vector<T> values;
    for (const auto& bytes : exchange({reinterpret_cast<const char*>(&own), sizeof own})) {
      std::memcpy(&values.emplace_back(), bytes.data(), sizeof own);
    }
    return values;
  }

  // For what members do between two exchanges: tells the others why this one gives up, and throws
  // if another has.
  void leave(const CommunicationError& reason);
  void check_for_leavers();

 private:
  void tell_all(int64_t round, const std::string& content);
  std::vector<int> collect(std::vector<std::string>& contents);

  MpiMembers& members_;
  const Duration timeout_;
  const Gate::Pass mpi_pass_;
  const uint64_t group_;
  uint64_t number_;
  int64_t round_ = 0;
};

}  // namespace pytorch_mpi
