#pragma once

#include <optional>

#include "core/transports/transport.hpp"
#include "mpi/notes.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi {

// Callers hold a pass of session.gate.
class MpiMembers final : public Members {
 public:
  // The order of `world_ranks` gives the ranks in the group.
  explicit MpiMembers(const std::vector<int>& world_ranks)
      : Members(world_ranks, index_in(world_ranks, session.rank)) {}

  // Unread notices would slow MPI's matching for every later group.
  ~MpiMembers() override {
    const auto pass = session.gate.enter();
    while (pass && !addresses_.empty() && next_notice()) {
    }
  }

  // The tag with which each rank takes this group's notices.
  void set_addresses(std::vector<int> addresses) { addresses_ = std::move(addresses); }

  bool has_exited(int peer) override { return runtime::has_exited(world_rank(peer)); }
  bool is_exiting() const override { return runtime::is_exiting; }
  void notify(int peer, const std::string& content) override {
    notes::post(world_rank(peer), addresses_[peer], content);
  }
  std::optional<Notice> next_notice() override {
    auto note = notes::take(MPI_ANY_SOURCE, addresses_[rank_]);
    if (!note) return std::nullopt;
    return Notice{index_in(world_ranks_, note->sender), std::move(note->content)};
  }

 private:
  static int index_in(const std::vector<int>& ranks, int rank) {
    return std::find(ranks.begin(), ranks.end(), rank) - ranks.begin();
  }

  std::vector<int> addresses_;
};

}  // namespace pytorch_mpi
