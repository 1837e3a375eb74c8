// Notices when timing has given the calls of futures' callbacks different places on two ranks.
//
// A group can hold back its own calls for its own futures' callbacks. It cannot for those of
// another group's futures, because holding back every group could deadlock. There, timing decides
// the order. So each call says which callback has made it, and whether it may have overtaken an
// earlier one. If two ranks put different calls in one place, one of the two has.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "base/call.hpp"

namespace pytorch_mpi {

// When a call would be made if every callback ran as soon as it was added. A callback takes a turn
// when it is added, and the turns that it takes in its turn begin with that one.
struct Turn {
  using Order = c10::SmallVector<uint64_t, 2>;

  bool operator<(const Turn& other) const { return order < other.order; }

  Order order;  // It counts the calls of all groups, so other ranks have other numbers.
  // These count only callbacks.
  uint64_t outer_callbacks = 0;  // Those that the program itself had added by then.
  uint64_t inner_path = 0;       // Tells apart those that stem from the last of them.
  uint64_t inner_callbacks = 0;  // Those that this one has added so far.
  // The address of the group that keeps this callback's calls in order, if one does.
  std::optional<int> group;
};

inline thread_local Turn turn_of_running_callback;

inline bool is_in_callback() {
  return !turn_of_running_callback.order.empty();
}
Turn take_turn();
// Whether a callback that comes before this turn has yet to finish.
bool overtakes_a_callback(const Turn& turn);

// Make it when the callback is added, and run the callback between enter() and leave().
class CallbackTurn {
 public:
  // `group` is the one from whose collective the future stems.
  explicit CallbackTurn(std::optional<int> group);
  CallbackTurn(const CallbackTurn&) = delete;
  ~CallbackTurn() { finish(); }

  std::optional<int> group() const { return turn_.group; }
  void enter();
  void leave();

 private:
  void finish();

  Turn turn_ = take_turn();
  Turn outer_;
};

// Numbers a group's callbacks from its own latest calls. So the numbers agree between its members,
// even if these have added different callbacks in the past.
class CallbackNumbers {
 public:
  // Call for each of the group's calls, in the order in which they run.
  decltype(Origin::callback) next(const Turn& turn, int group);

 private:
  struct ProgramsCall {
    uint64_t order;
    uint64_t outer_callbacks;
    uint64_t number;
  };

  std::deque<ProgramsCall> recent_{{0, take_turn().outer_callbacks, 0}};
};

}  // namespace pytorch_mpi
