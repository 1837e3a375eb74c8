// Gives calls the order that they would have if every callback ran as soon as it was added.
//
// Each call and each callback takes a sequence number, and what a callback does takes numbers that
// begin with the callback's. One on a group's own future also *holds* its position in that group's
// queue until it returns.
//
// Any other callback cannot, because holding back every group could deadlock. There, timing
// decides. So each call says which callback has made it, and whether it may have overtaken an
// earlier one. If two ranks put different calls in one position, one of the two has.
#pragma once

#include <c10/core/Device.h>

#include "comm/collective_queue.hpp"

namespace pytorch_mpi {

struct Group;

struct CallOrder {
  // It counts the calls of all groups, so other ranks have other numbers.
  SequenceNumber sequence;
  bool is_from_callback = false;
  bool overtakes = false;  // Whether a callback with a lower number had yet to finish.
  // These count only callbacks.
  uint64_t outer_callbacks = 0;  // Those that the program itself had added by then.
  uint64_t inner_path = 0;       // Tells apart those that stem from the last of them.
  uint64_t inner_callbacks = 0;  // Those that this one has added so far.
  // The address of the group that keeps this callback's calls in order, if one does.
  std::optional<int> group{};
};

// For a call that this thread makes now.
CallOrder take_order();

// A reservation in a group's queue, for callbacks that have yet to run or to return.
struct Hold {
  Hold(std::shared_ptr<Group> group, const SequenceNumber& owner);

  const std::shared_ptr<Group> group;
  const Gate::Pass host_driven;
  SequenceNumber position;
  const std::unique_ptr<Reservation> reservation;
};

// Exists while this thread runs a callback, or a collective's future runs all of its own.
class CallbackScope {
 public:
  CallbackScope(CallOrder order, Hold* hold);
  CallbackScope(const CallbackScope&) = delete;
  ~CallbackScope();

  static bool is_active() { return innermost_; }
  // Call before posting a collective, or waiting for anything. A callback can run inside an earlier
  // one, whose hold would then stop the calls in between. This moves such holds behind those calls.
  // Returns whether one of them is of that group.
  static bool catch_up(const Group* group = nullptr);

 private:
  friend CallOrder take_order();
  friend class Callback;

  static void place_holds();

  static inline thread_local CallbackScope* innermost_ = nullptr;
  CallOrder order_;
  Hold* const hold_;
  CallbackScope* const outer_;
  bool has_caught_up_ = false;
};

// The collective that a future stems from, directly or through calls of `then`.
struct FutureSource {
  std::weak_ptr<Group> group;
  int address;
  SequenceNumber sequence;
  std::vector<c10::Device> devices;

  // Has the group's own thread run the callbacks that are ready.
  void run_callbacks_elsewhere() const;
};

// A callback in Python, from when it is added. Run it between enter() and leave().
class Callback {
 public:
  Callback(std::optional<FutureSource> source, bool is_done);
  Callback(const Callback&) = delete;
  ~Callback() { finish(); }

  // That of the future which `then` returns, if the callback's calls are kept in order.
  const std::optional<FutureSource>& source() const { return source_; }
  bool holds_position() const { return hold_.has_value(); }
  // Not while an earlier one of its group is running, which keeps the number of threads down.
  bool may_start() const;
  void enter();
  void leave();

  // Runs those of a group that may start and whose futures are done. It takes the GIL.
  static inline std::function<void(int address)>& run_ready = *new std::function<void(int)>;

 private:
  void finish();

  CallOrder order_ = take_order();
  std::optional<FutureSource> source_;
  std::optional<Hold> hold_;
  std::optional<CallbackScope> scope_;
};

// Numbers a group's callbacks from its own latest calls. So the numbers agree between its members,
// even if these have added different callbacks in the past.
class CallbackNumbers {
 public:
  // Call for each of the group's calls, in the order in which they run.
  Origin origin_of(const CallOrder& call, int group);

 private:
  struct ProgramsCall {
    uint64_t sequence;
    uint64_t outer_callbacks;
    uint64_t number;
  };

  SequenceNumber latest_;
  std::deque<ProgramsCall> recent_{{0, take_order().outer_callbacks, 0}};
};

}  // namespace pytorch_mpi
