#include "torch/pending_calls.hpp"

#include "torch/process/interrupts.hpp"

namespace pytorch_mpi::pending_calls {
namespace {

struct Facts {
  int group;  // Its address.
  std::shared_ptr<std::atomic<bool>> has_reported_failure;
  c10::Device device;
  SequenceNumber sequence;
  bool is_in_batch = false;
};

struct List {
  std::mutex mutex;  // A forked child may have got it locked. No work is dropped under it.
  std::unordered_map<const Work*, std::pair<Facts, c10::weak_intrusive_ptr<Work>>> living;
  // The first that was dropped, for each group.
  std::unordered_map<int, std::pair<Facts, std::exception_ptr>> failures;
};

List& list = *new List;

template <typename Filter>
Works find_before(const SequenceNumber& sequence, Filter is_wanted) {
  Works found;
  const std::lock_guard lock(list.mutex);
  for (const auto& [address, entry] : list.living) {
    if (!is_wanted(entry.first) || !(entry.first.sequence < sequence)) continue;
    if (auto work = entry.second.lock()) found.push_back(std::move(work));
  }
  return found;
}

void finish_one(Work& work) {
  const bool has_heard = *work.group->has_reported_failure;
  try {
    work.wait(kNoTimeout);
  } catch (const c10::DistBackendError&) {
    if (!has_heard) throw;
  }
  // With NCCL, they would have queued their kernels when they were added.
  for (Backoff backoff; work.owes_callbacks() && !CallbackScope::is_active(); backoff.pause()) {
    if (backoff.is_interrupted()) interrupts::raise_if_noticed();
  }
  if (work.owes_callbacks()) return;
  const std::lock_guard lock(list.mutex);
  list.living.erase(&work);
}

template <typename Filter>
void finish(Filter is_wanted) {
  if (session.is_forked_child) return;
  const SequenceNumber sequence = take_order().sequence;
  // Their callbacks may start more.
  for (Works works; !(works = find_before(sequence, is_wanted)).empty();) {
    for (const auto& work : works) finish_one(*work);
    if (CallbackScope::is_active()) break;
  }
  const std::lock_guard lock(list.mutex);
  for (const auto& [group, failure] : list.failures) {
    const auto& [facts, error] = failure;
    if (is_wanted(facts) && !facts.has_reported_failure->exchange(true))
      std::rethrow_exception(error);
  }
}

void report_unheard(const std::exception_ptr& error) {
  process_exit::set_failure_exit_status(
      message_of(error) +
      "\nThe program never waited for that call, so it may have used a result "
      "that had not come. Call wait() on the handle to get such an error.");
}

}  // namespace

void add(const c10::intrusive_ptr<Work>& work, c10::Device device) {
  const Group& group = *work->group;
  const std::lock_guard lock(list.mutex);
  list.living.try_emplace(
      work.get(), Facts{group.address, group.has_reported_failure, device, work->order.sequence},
      c10::weak_intrusive_ptr<Work>(work));
}

bool mark_as_part_of_batch(const Work& work) {
  const std::lock_guard lock(list.mutex);
  const auto entry = list.living.find(&work);
  return entry != list.living.end() && (entry->second.first.is_in_batch = true);
}

void note_dropped(const Work& work) {
  if (session.is_forked_child) return;
  const std::lock_guard lock(list.mutex);
  const auto entry = list.living.extract(&work);
  if (entry && work.has_failed_unheard())
    list.failures.try_emplace(work.group->address, entry.mapped().first, work.exception());
}

void finish_on_accelerator(c10::DeviceIndex index) {
  finish([&](const Facts& call) { return !call.device.is_cpu() && call.device.index() == index; });
}

void finish_group(const Group& group) {
  finish([&](const Facts& call) { return call.group == group.address; });
}

Works unfinished_batches(const Group& group) {
  Works parts = find_before(take_order().sequence, [&](const Facts& call) {
    return call.is_in_batch && call.group == group.address;
  });
  parts.erase(std::remove_if(parts.begin(), parts.end(), std::mem_fn(&Work::isCompleted)),
              parts.end());
  return parts;
}

void check_for_unheard_failures() {
  if (session.is_forked_child) return;
  for (const auto& work : find_before({UINT64_MAX}, [](const Facts&) { return true; })) {
    if (work->has_failed_unheard()) report_unheard(work->exception());
  }
  const std::lock_guard lock(list.mutex);
  for (const auto& [group, failure] : list.failures) {
    if (!*failure.first.has_reported_failure) report_unheard(failure.second);
  }
}

}  // namespace pytorch_mpi::pending_calls
