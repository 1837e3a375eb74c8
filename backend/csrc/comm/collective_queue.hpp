// Runs a group's collectives one at a time, in the order of their sequence numbers.
#pragma once

#include <deque>

#include "comm/progress.hpp"
#include "core/executor/executor.hpp"

namespace pytorch_mpi {

// Like the number of a section: 7.1 and 7.2 come after 7, and before 8.
struct SequenceNumber {
  uint64_t first = 0;
  std::vector<uint64_t> rest{};

  bool operator<(const SequenceNumber& other) const {
    return std::tie(first, rest) < std::tie(other.first, other.rest);
  }
  SequenceNumber followed_by(uint64_t part) const {
    SequenceNumber longer = *this;
    longer.rest.push_back(part);
    return longer;
  }
  // It comes after all numbers that begin with this one.
  SequenceNumber end() const { return followed_by(UINT64_MAX); }
};

struct Collective {
  const char* name;
  Clock::duration timeout;
  SequenceNumber sequence;
  // Sets the next of its calls of the engine, once the one before has finished. Returns false after
  // the last.
  std::function<bool(Call&)> next_call;
  // It starts once these have succeeded, and fails if one of them does.
  std::vector<std::shared_ptr<Request>> prerequisites{};
  // It goes to the back and nothing passes it, as when a device has been told of this order.
  bool is_pinned = false;
  uint64_t id = 0;
};

// For next_call() to throw on every rank alike. The group stays usable.
struct RefusedError : CommunicationError {
  using CommunicationError::CommunicationError;
};

// Of a collective that did not run, since one before it had failed.
struct EarlierFailure : CommunicationError {
  explicit EarlierFailure(std::exception_ptr cause)
      : CommunicationError(what_of(cause)), cause(cause) {}
  std::exception_ptr cause;
};

class CollectiveQueue final : public Progress {
 public:
  explicit CollectiveQueue(QueueOptions options);

  std::shared_ptr<Request> post(Collective collective, Triggers triggers);
  // Moves that owner's reservation, or removes it.
  void reserve(const void* owner, std::optional<SequenceNumber> sequence);

 private:
  class Posted;
  // A request, or else a reservation.
  struct Entry {
    SequenceNumber sequence;
    std::shared_ptr<Posted> request;
    const void* owner = nullptr;
  };

  void insert(Entry entry);
  bool take_next();
  void end_current(std::exception_ptr error, bool is_abandoned = false);

  bool advance() override;
  Request* current() override;
  size_t progress_of(const Request&) const override { return events_ + executor_.steps_taken(); }
  void check(Request& request, Deadline& deadline) override;
  void cancel(Request& request, std::exception_ptr error) override;
  void wait_in_background(Request&) override {}
  void abandon() override;
  State state() const override;
  Activity activity(const Request* timed, bool moved) override;

  Executor executor_;
  std::deque<Entry> entries_;
  std::shared_ptr<Posted> current_;
  Call call_;
  bool is_in_call_ = false;
  bool has_reported_failure_ = false;
  size_t events_ = 0;
};

// Keeps a position in the queue. Until it is destroyed, no collective with a higher number starts.
// A pinned collective is never held up this way.
class Reservation {
 public:
  Reservation(std::shared_ptr<CollectiveQueue> queue, const SequenceNumber& sequence)
      : queue_(std::move(queue)) {
    move_to(sequence);
  }
  Reservation(const Reservation&) = delete;
  ~Reservation() { queue_->reserve(this, std::nullopt); }

  void move_to(const SequenceNumber& sequence) { queue_->reserve(this, sequence); }

 private:
  const std::shared_ptr<CollectiveQueue> queue_;
};

}  // namespace pytorch_mpi
