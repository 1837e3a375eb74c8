// Which ranks of a group share a machine.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

namespace pytorch_mpi {

// Machines form a ring in the order of their numbers. Their lowest ranks are their *leaders*.
class MachineMap {
 public:
  MachineMap() = default;
  // For each rank, any number that it shares with the ranks of its machine. Those give the order.
  explicit MachineMap(const std::vector<int>& names) {
    const std::set<int> known(names.begin(), names.end());
    ranks_.resize(known.size());
    for (const int name : names) {
      const int machine = std::distance(known.begin(), known.find(name));
      ranks_[machine].push_back(size());
      machines_.push_back(machine);
    }
    indices_.resize(size());
    for (const std::vector<int>& ranks : ranks_) {
      most_on_a_machine_ = std::max<int>(most_on_a_machine_, ranks.size());
      for (const int rank : ranks) {
        indices_[rank] = by_machine_.size();
        by_machine_.push_back(rank);
      }
    }
  }

  int size() const { return static_cast<int>(machines_.size()); }
  int machines() const { return static_cast<int>(ranks_.size()); }
  int most_on_a_machine() const { return most_on_a_machine_; }
  bool are_apart(int rank, int other) const { return machines_[rank] != machines_[other]; }
  bool is_consecutive() const { return std::is_sorted(machines_.begin(), machines_.end()); }

  // The ranks of the machine that is so many after that of `rank`, or before it, round the ring.
  const std::vector<int>& machine_of(int rank, int after = 0) const {
    return ranks_[(machines_[rank] + machines() + after) % machines()];
  }

  // A *tour* visits all ranks from `start` on, and each machine once. These two invert each other.
  int index_in_tour(int start, int rank) const {
    const std::vector<int>& home = machine_of(start);
    if (machines_[rank] != machines_[start]) {
      return (indices_[rank] - indices_[home[0]] + size()) % size();
    }
    return (indices_[rank] - indices_[start] + home.size()) % home.size();
  }
  int rank_in_tour(int start, size_t index) const {
    const std::vector<int>& home = machine_of(start);
    if (index >= home.size()) return by_machine_[(indices_[home[0]] + index) % size()];
    return home[(indices_[start] - indices_[home[0]] + index) % home.size()];
  }

 private:
  std::vector<int> machines_;            // By rank.
  std::vector<std::vector<int>> ranks_;  // By machine.
  std::vector<int> by_machine_;          // The same, end to end.
  std::vector<int> indices_;             // Of each rank in by_machine_.
  int most_on_a_machine_ = 0;
};

}  // namespace pytorch_mpi
