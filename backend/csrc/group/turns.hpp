// Notices a call that a future's callback makes after calls that the program made later.
//
// A group can hold back its own calls for its own futures' callbacks. It cannot for those of
// another group's futures, because holding back every group could deadlock. There, timing decides
// the order, so each call says how many have overtaken it. Ranks whose orders differ then differ in
// that too.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

namespace pytorch_mpi {

// When a call would be made if every callback ran as soon as it was added. A callback takes a turn
// when it is added, and the turns that it takes in its turn begin with that one.
using Turn = c10::SmallVector<uint64_t, 2>;

inline thread_local Turn turn_of_running_callback;

inline Turn take_turn() {
  static std::atomic<uint64_t> taken{0};
  Turn turn = turn_of_running_callback;
  turn.push_back(++taken);
  return turn;
}

// The turns of a group's latest calls, as many as a message's label can count.
class RecentTurns {
 public:
  // Returns the number of them that should have come after this one.
  uint8_t add(Turn turn) {
    const auto is_later = [&](const Turn& other) { return turn < other; };
    const bool is_from_callback = turn.size() > 1;
    const auto later = is_from_callback ? std::count_if(turns_.begin(), turns_.end(), is_later) : 0;
    turns_[added_++ % turns_.size()] = std::move(turn);
    return static_cast<uint8_t>(later);
  }

 private:
  std::vector<Turn> turns_ = std::vector<Turn>(UINT8_MAX);
  size_t added_ = 0;
};

}  // namespace pytorch_mpi
