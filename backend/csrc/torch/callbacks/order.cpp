#include "torch/callbacks/order.hpp"

#include <set>

#include "torch/group.hpp"

namespace pytorch_mpi {
namespace {

struct Callbacks {
  std::atomic<uint64_t> added_by_program{0};
  std::atomic<size_t> count_unfinished{0};  // Spares most calls the mutex.
  std::mutex mutex;                         // A forked child may have got it locked.
  std::set<SequenceNumber> unfinished;
  std::set<const Hold*> running;  // The mutex guards their positions too.
};

Callbacks& callbacks = *new Callbacks;

bool overtakes_a_callback(const SequenceNumber& call) {
  if (callbacks.count_unfinished == 0 || session.is_forked_child) return false;
  const std::lock_guard lock(callbacks.mutex);
  return std::any_of(callbacks.unfinished.begin(), callbacks.unfinished.lower_bound(call),
                     [&](const SequenceNumber& earlier) { return earlier.end() < call; });
}

}  // namespace

CallOrder take_order() {
  static std::atomic<uint64_t> taken{0};
  const CallbackScope* const scope = CallbackScope::innermost_;
  CallOrder order = scope ? scope->order_ : CallOrder{};
  order.sequence = scope ? order.sequence.followed_by(++taken) : SequenceNumber{++taken};
  if (!order.is_from_callback) order.outer_callbacks = callbacks.added_by_program;
  order.overtakes = overtakes_a_callback(order.sequence);
  return order;
}

Hold::Hold(std::shared_ptr<Group> its_group, const SequenceNumber& owner)
    : group(std::move(its_group)),
      host_driven(host_driven_work()),
      position(owner.end()),
      reservation(group->communicator.reserve(position)) {}

CallbackScope::CallbackScope(CallOrder order, Hold* hold)
    : order_(std::move(order)), hold_(hold), outer_(std::exchange(innermost_, this)) {}

CallbackScope::~CallbackScope() {
  innermost_ = outer_;
  if (has_caught_up_) place_holds();
}

bool CallbackScope::catch_up(const Group* group) {
  const bool is_first_time = innermost_ && !std::exchange(innermost_->has_caught_up_, true);
  if (is_first_time) place_holds();
  bool holds_group = false;
  for (const CallbackScope* scope = innermost_; scope; scope = scope->outer_) {
    if (!scope->hold_) continue;
    const Group& held = *scope->hold_->group;
    holds_group |= &held == group;
    // Callbacks in between may have been waiting for the outer one, or for this one, to return.
    if (is_first_time && !innermost_->hold_)
      held.collective_callbacks->run([address = held.address] { Callback::run_ready(address); });
  }
  return holds_group;
}

void CallbackScope::place_holds() {
  const std::lock_guard lock(callbacks.mutex);
  SequenceNumber needed;
  for (const CallbackScope* scope = innermost_; scope; scope = scope->outer_) {
    const SequenceNumber position = std::max(needed, scope->order_.sequence.end());
    if (scope->hold_) scope->hold_->reservation->move_to(scope->hold_->position = position);
    if (scope->has_caught_up_) needed = position;
  }
}

void FutureSource::run_callbacks_elsewhere() const {
  if (const auto own = group.lock())
    own->collective_callbacks->run([address = address] { Callback::run_ready(address); });
}

Callback::Callback(std::optional<FutureSource> source, bool is_done) {
  // Timing decides when any other callback adds this one. Nor may it hold up its own future.
  const bool is_ordered = source && source->sequence.end() < order_.sequence &&
                          (!order_.is_from_callback || order_.group == source->address);
  order_.group = is_ordered ? std::optional(source->address) : std::nullopt;
  if (std::exchange(order_.is_from_callback, true)) {
    order_.inner_path =
        31 * order_.inner_path + ++CallbackScope::innermost_->order_.inner_callbacks;
    order_.inner_callbacks = 0;
  } else {
    order_.outer_callbacks = ++callbacks.added_by_program;
  }
  if (session.is_forked_child) return;
  if (is_ordered) {
    source_ = std::move(source);
    source_->sequence = order_.sequence;
    if (auto group = is_done ? nullptr : source_->group.lock())
      hold_.emplace(std::move(group), order_.sequence);
  }
  const std::lock_guard lock(callbacks.mutex);
  callbacks.unfinished.insert(order_.sequence);
  ++callbacks.count_unfinished;
}

bool Callback::may_start() const {
  const std::lock_guard lock(callbacks.mutex);
  return std::none_of(callbacks.running.begin(), callbacks.running.end(), [&](const Hold* other) {
    return other->group == hold_->group && other->position < hold_->position;
  });
}

void Callback::enter() {
  scope_.emplace(order_, hold_ ? &*hold_ : nullptr);
  if (!hold_) return;
  const std::lock_guard lock(callbacks.mutex);
  callbacks.running.insert(&*hold_);
}

void Callback::leave() {
  scope_.reset();
  finish();
  hold_.reset();
}

void Callback::finish() {
  if (session.is_forked_child) return;
  const std::lock_guard lock(callbacks.mutex);
  callbacks.count_unfinished -= callbacks.unfinished.erase(order_.sequence);
  if (hold_) callbacks.running.erase(&*hold_);
}

Origin CallbackNumbers::origin_of(const CallOrder& call, int group) {
  constexpr size_t kRemembered = 256;
  // These cannot swap positions, so they share a number that no other callback can shift.
  constexpr uint16_t kOnOwnFuture = UINT16_MAX;
  if (call.group == group) return {kOnOwnFuture, call.overtakes};
  if (!call.is_from_callback) {
    // A call of several parts counts once.
    if (latest_ < call.sequence || call.sequence < latest_)
      recent_.push_back({call.sequence.first, call.outer_callbacks, recent_.back().number + 1});
    latest_ = call.sequence;
    if (recent_.size() > kRemembered) recent_.pop_front();
    return {0, call.overtakes};
  }
  const auto is_earlier = [&](const ProgramsCall& other) {
    return other.sequence < call.sequence.first;
  };
  const ProgramsCall& before = *std::find_if(recent_.rbegin(), recent_.rend() - 1, is_earlier);
  // With these primes, callbacks that are near each other never share a number.
  const uint64_t number = (call.outer_callbacks - before.outer_callbacks) + 251 * before.number +
                          16411 * call.inner_path;
  return {static_cast<uint16_t>(1 + (number - 1) % (kOnOwnFuture - 1)), call.overtakes};
}

}  // namespace pytorch_mpi
