#include "group/turns.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

struct Callbacks {
  std::atomic<uint64_t> added_by_program{0};
  std::atomic<size_t> count_unfinished{0};  // Spares most calls the mutex.
  std::mutex mutex;                         // A forked child may have got it locked.
  std::set<Turn::Order> unfinished;
};

Callbacks& callbacks = *new Callbacks;

bool stems_from(const Turn::Order& turn, const Turn::Order& callback) {
  return callback.size() < turn.size() &&
         std::equal(callback.begin(), callback.end(), turn.begin());
}

}  // namespace

Turn take_turn() {
  static std::atomic<uint64_t> taken{0};
  Turn turn = turn_of_running_callback;
  if (!is_in_callback()) turn.outer_callbacks = callbacks.added_by_program;
  turn.order.push_back(++taken);
  return turn;
}

bool overtakes_a_callback(const Turn& turn) {
  if (callbacks.count_unfinished == 0) return false;
  const std::lock_guard lock(callbacks.mutex);
  return std::any_of(callbacks.unfinished.begin(), callbacks.unfinished.lower_bound(turn.order),
                     [&](const Turn::Order& earlier) { return !stems_from(turn.order, earlier); });
}

CallbackTurn::CallbackTurn(std::optional<int> group) {
  // Timing decides when any other callback adds this one.
  turn_.group = !is_in_callback() || turn_.group == group ? group : std::nullopt;
  if (is_in_callback()) {
    turn_.inner_path = 31 * turn_.inner_path + ++turn_of_running_callback.inner_callbacks;
    turn_.inner_callbacks = 0;
  } else {
    turn_.outer_callbacks = ++callbacks.added_by_program;
  }
  if (runtime::is_forked_child()) return;
  const std::lock_guard lock(callbacks.mutex);
  callbacks.unfinished.insert(turn_.order);
  ++callbacks.count_unfinished;
}

void CallbackTurn::enter() {
  outer_ = std::exchange(turn_of_running_callback, turn_);
}

void CallbackTurn::leave() {
  turn_of_running_callback = std::move(outer_);
  finish();
}

void CallbackTurn::finish() {
  if (runtime::is_forked_child()) return;
  const std::lock_guard lock(callbacks.mutex);
  callbacks.count_unfinished -= callbacks.unfinished.erase(turn_.order);
}

uint16_t CallbackNumbers::next(const Turn& turn, int group) {
  constexpr size_t kRemembered = 256;
  // These cannot swap places, so they share a number that no other callback can shift.
  constexpr uint16_t kOnOwnFuture = UINT16_MAX;
  if (turn.group == group) return kOnOwnFuture;
  if (turn.order.size() == 1) {
    recent_.push_back({turn.order[0], turn.outer_callbacks, recent_.back().number + 1});
    if (recent_.size() > kRemembered) recent_.pop_front();
    return 0;
  }
  const auto is_earlier = [&](const ProgramsCall& call) { return call.order < turn.order[0]; };
  const ProgramsCall& before = *std::find_if(recent_.rbegin(), recent_.rend() - 1, is_earlier);
  // With these primes, callbacks that are near each other never share a number.
  const uint64_t number = (turn.outer_callbacks - before.outer_callbacks) + 251 * before.number +
                          16411 * turn.inner_path;
  return 1 + (number - 1) % (kOnOwnFuture - 1);
}

}  // namespace pytorch_mpi
