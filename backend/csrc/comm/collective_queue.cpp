#include "comm/collective_queue.hpp"

namespace pytorch_mpi {

class CollectiveQueue::Posted final : public Request {
 public:
  Posted(CollectiveQueue& queue, Collective&& its_collective, Triggers&& triggers)
      : Request(queue.shared_from_this(), std::move(triggers), its_collective.timeout,
                its_collective.id),
        collective(std::move(its_collective)) {
    pass_ = queue.options_.gate.enter();
  }

  std::string name() const override { return collective.name; }

  bool may_start() {
    for (auto& earlier = collective.prerequisites; !earlier.empty(); earlier.pop_back()) {
      if (!earlier.back()->test()) return false;
      if (const std::exception_ptr& error = earlier.back()->error())
        throw CommunicationError(earlier.back()->name() + " failed: " + what_of(error));
    }
    return has_started = has_started || !triggers_.start || triggers_.start();
  }

  Collective collective;
  bool has_started = false;
};

CollectiveQueue::CollectiveQueue(QueueOptions options)
    : Progress(std::move(options), "mpi collectives"),
      executor_(members_, *options_.channels->for_collectives, options_.name_type) {}

std::shared_ptr<Request> CollectiveQueue::post(Collective collective, Triggers triggers) {
  auto request = std::make_shared<Posted>(*this, std::move(collective), std::move(triggers));
  const auto post = [this](const std::shared_ptr<Posted>& posted) {
    insert({std::move(posted->collective.sequence), posted});
  };
  if (!try_to_post([&] { post(request); })) submit([=] { post(request); }, Command::kPost);
  return request;
}

void CollectiveQueue::reserve(const void* owner, std::optional<SequenceNumber> sequence) {
  submit(
      [this, owner, sequence = std::move(sequence)] {
        const auto old = std::find_if(entries_.begin(), entries_.end(),
                                      [&](const Entry& entry) { return entry.owner == owner; });
        if (old != entries_.end()) entries_.erase(old);
        if (sequence) insert({*sequence, nullptr, owner});
        events_ += !current_;
      },
      Command::kLazy);
  wake();
}

void CollectiveQueue::insert(Entry entry) {
  const auto is_pinned = [](const Entry& any) {
    return any.request && any.request->collective.is_pinned;
  };
  auto next = entries_.end();
  for (; !is_pinned(entry) && next != entries_.begin() && entry.sequence < next[-1].sequence;
       --next) {
    if (!is_pinned(next[-1])) continue;
    if (!entry.request) return;  // Behind that one, it would hold up its owner's own calls.
    break;
  }
  entries_.insert(next, std::move(entry));
}

// Reservations no longer count once the group has failed, or the program that would end them has.
bool CollectiveQueue::take_next() {
  while (!entries_.empty() && !entries_.front().request) {
    if (!failure_ && !members_.is_exiting()) return false;
    entries_.pop_front();
  }
  if (entries_.empty()) return false;
  current_ = std::move(entries_.front().request);
  entries_.pop_front();
  for (const auto& observer : options_.observers) observer->on_start(*current_);
  if (failure_) return true;
  for (const auto& earlier : current_->collective.prerequisites) earlier->wait_in_background();
  return true;
}

void CollectiveQueue::end_current(std::exception_ptr error, bool is_abandoned) {
  ++events_;
  // Now, since whoever waits for it may read the counters before this poll is over.
  const BytesSent sent = std::exchange(executor_.sent, {});
  for (const auto& observer : options_.observers) observer->on_sent(sent);
  const std::shared_ptr<Posted> request = std::move(current_);
  request->collective.next_call = nullptr;
  end(*request, std::move(error), is_abandoned);
}

// It ends one collective at most, so that the commands of its end come before the next.
bool CollectiveQueue::advance() {
  if (!current_ && !take_next()) return false;
  if (failure_) {
    const bool is_first = !std::exchange(has_reported_failure_, true);
    end_current(is_first ? failure_ : std::make_exception_ptr(EarlierFailure(failure_)));
    return true;
  }
  // Their own time-outs apply to the prerequisites.
  events_ += !current_->collective.prerequisites.empty();
  if (!current_->may_start()) return false;
  for (;; is_in_call_ = false) {
    if (!is_in_call_) {
      std::exception_ptr refusal;
      try {
        is_in_call_ = current_->collective.next_call(call_);
      } catch (const RefusedError&) {
        refusal = std::current_exception();
      }
      if (!is_in_call_) return end_current(refusal), true;
      ++events_;
      executor_.start(call_, choose(call_, members_.rank(), options_.channels->topology),
                      current_->timeout);
    }
    const bool moved = executor_.advance();
    if (!executor_.is_finished()) return moved;
  }
}

Request* CollectiveQueue::current() {
  return current_.get();
}

void CollectiveQueue::check(Request& request, Deadline& deadline) {
  if (&request == current_.get()) {
    if (is_in_call_) return executor_.check(deadline);
    if (deadline.has_passed()) throw device_timed_out(request.timeout, "finish its earlier work");
  } else if (state() == State::kHeld && deadline.has_passed()) {
    cancel(request,
           failure(deadline.timed_out() +
                   " waiting for a future's callback to return. The group's later calls run "
                   "only then, so a callback must not wait for them."));
  }
}

// The other ranks may make that call, so this one is out of step from now on.
void CollectiveQueue::cancel(Request& request, std::exception_ptr error) {
  if (&request == current_.get()) {
    for (const auto& earlier : current_->collective.prerequisites) earlier->cancel(what_of(error));
    std::rethrow_exception(error);
  }
  const auto entry = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& any) { return any.request.get() == &request; });
  // A device expects pinned collectives to end in their order.
  if (!entry->request->collective.is_pinned) {
    const std::shared_ptr<Posted> cancelled = std::move(entry->request);
    entries_.erase(entry);
    cancelled->collective.next_call = nullptr;
    end(request, error);
    has_reported_failure_ = true;
  }
  std::rethrow_exception(error);
}

void CollectiveQueue::abandon() {
  if (!current_) return;
  try {
    if (std::exchange(is_in_call_, false)) executor_.abandon();
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
  has_reported_failure_ = true;
  end_current(failure_, current_->has_started);
}

Progress::State CollectiveQueue::state() const {
  if (!current_ && entries_.empty()) return State::kEmpty;
  return current_ || entries_.front().request || failure_ ? State::kBusy : State::kHeld;
}

Activity CollectiveQueue::activity(const Request*, bool moved) {
  const BytesSent sent = std::exchange(executor_.sent, {});
  if (moved) return {Activity::kMoving, 0, sent};
  if (!is_in_call_ || executor_.waits_for_copies()) return {Activity::kIdle, 0, sent};
  return {Activity::kWaitingForPeers, executor_.largest_piece(), sent};
}

}  // namespace pytorch_mpi
