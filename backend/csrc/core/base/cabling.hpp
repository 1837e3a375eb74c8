// Which hosts have a cable between them, and the ways along those cables.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace pytorch_mpi {

// Its ranks are world ranks. A host is known by its lowest rank, which relays for it.
class Cabling {
 public:
  // Where several ways are shortest, as to the opposite host of a ring, so many share the load.
  static constexpr int kWays = 2;

  // Each rank has its host, and the names of that host's cables. A name joins all that have it.
  Cabling(std::vector<int> hosts, const std::vector<std::vector<std::string>>& cables)
      : hosts_(std::move(hosts)), neighbours_(hosts_.size()), distances_(hosts_.size()) {
    const int size = hosts_.size();
    for (int host = 0; host < size; ++host) {
      const auto& own = cables[host];
      for (int other = 0; other < size; ++other) {
        if (host == other || hosts_[host] != host || hosts_[other] != other) continue;
        const auto& its = cables[other];
        if (std::find_first_of(own.begin(), own.end(), its.begin(), its.end()) != own.end())
          neighbours_[host].push_back(other);
      }
    }
    for (int host = 0; host < size; ++host) {
      if (hosts_[host] != host) continue;
      find_distances(host);
      walk_from(host);
    }
  }

  // Hosts that no cables join count as neighbours, since the job's network joins them.
  bool needs_relay(int from, int to) const { return distances_[hosts_[to]][hosts_[from]] > 1; }

  // Whether a way between two other hosts can lead through this rank.
  bool relays(int rank) const {
    for (const int one : neighbours_[rank]) {
      for (const int other : neighbours_[rank]) {
        if (needs_relay(one, other)) return true;
      }
    }
    return false;
  }

  // The rank that gets a message for `to` next, which at the last hop is `to` itself.
  int next_hop(int from, int to, int way) const {
    if (!needs_relay(from, to)) return to;
    const std::vector<int>&distances = distances_[hosts_[to]], &others = neighbours_[hosts_[from]];
    const auto is_nearer = [&](int host) { return distances[host] < distances[hosts_[from]]; };
    return way ? *std::find_if(others.rbegin(), others.rend(), is_nearer)
               : *std::find_if(others.begin(), others.end(), is_nearer);
  }

  // Of that rank's host, in a depth-first walk. Going from each host to the next, and then back to
  // the first, uses each cable of a ring or a tree at most once in each direction.
  int place_in_walk(int rank) const {
    return std::find(walk_.begin(), walk_.end(), hosts_[rank]) - walk_.begin();
  }

 private:
  static constexpr int kUnreached = -1;

  void find_distances(int start) {
    std::vector<int>& distances = distances_[start];
    distances.assign(hosts_.size(), kUnreached);
    distances[start] = 0;
    std::vector<int> reached{start};
    for (size_t next = 0; next < reached.size(); ++next) {
      const int host = reached[next];
      for (const int other : neighbours_[host]) {
        if (distances[other] != kUnreached) continue;
        distances[other] = distances[host] + 1;
        reached.push_back(other);
      }
    }
  }

  void walk_from(int host) {
    if (std::count(walk_.begin(), walk_.end(), host)) return;
    walk_.push_back(host);
    for (const int other : neighbours_[host]) walk_from(other);
  }

  std::vector<int> hosts_;
  std::vector<std::vector<int>> neighbours_;
  std::vector<std::vector<int>> distances_;  // In cables.
  std::vector<int> walk_;
};

}  // namespace pytorch_mpi
