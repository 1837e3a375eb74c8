#include "group/pending_calls.hpp"

#include <unordered_map>

#include "group/collective_queue.hpp"
#include "group/interrupts.hpp"
#include "group/turns.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi::pending_calls {
namespace {

using Works = std::vector<c10::intrusive_ptr<Work>>;

struct Facts {
  std::shared_ptr<GroupStatus> group;
  c10::Device device;
  bool is_batch;
  Turn turn;
};

struct List {
  std::mutex mutex;  // A forked child may have got it locked. No work is dropped under it.
  std::unordered_map<const Work*, std::pair<Facts, c10::weak_intrusive_ptr<Work>>> living;
  // The first that was dropped, for each group.
  std::unordered_map<const GroupStatus*, std::pair<Facts, std::exception_ptr>> failures;
};

List& list = *new List;

template <typename Filter>
Works find_before(const Turn& turn, Filter is_wanted) {
  Works found;
  const std::lock_guard lock(list.mutex);
  for (const auto& [address, entry] : list.living) {
    if (!is_wanted(entry.first) || !(entry.first.turn < turn)) continue;
    if (auto work = entry.second.lock()) found.push_back(std::move(work));
  }
  return found;
}

void finish_one(Work& work) {
  const bool has_heard = work.group->has_told_of_failure;
  try {
    work.wait(kNoTimeout);
  } catch (const c10::DistBackendError&) {
    if (!has_heard) throw;
  }
  // With NCCL, they would have queued their kernels when they were added.
  for (Backoff backoff; work.owes_callbacks && !is_in_callback(); backoff.pause()) {
    if (is_interrupted()) interrupts::raise_if_noticed();
  }
}

template <typename Filter>
void finish(Filter is_wanted) {
  if (runtime::is_forked_child()) return;
  const Turn turn = take_turn();
  // Their callbacks may start more.
  for (Works works; !(works = find_before(turn, is_wanted)).empty();) {
    CollectiveQueue::catch_up_with_callback();
    for (const auto& work : works) {
      finish_one(*work);
      if (!work->owes_callbacks) remove(*work);
    }
    if (is_in_callback()) break;
  }
  const std::lock_guard lock(list.mutex);
  for (const auto& [address, failure] : list.failures) {
    const auto& [facts, error] = failure;
    if (is_wanted(facts) && !facts.group->has_told_of_failure.exchange(true))
      std::rethrow_exception(error);
  }
}

void forbid_success(const std::exception_ptr& error) {
  runtime::forbid_success(message_of(error) +
                          "\nThe program never waited for that call, so it may have used a result "
                          "that had not come. Call wait() on the handle to get such an error.");
}

}  // namespace

void add(const c10::intrusive_ptr<Work>& work, c10::Device device, bool is_batch) {
  const std::lock_guard lock(list.mutex);
  list.living.try_emplace(work.get(), Facts{work->group, device, is_batch, take_turn()},
                          c10::weak_intrusive_ptr<Work>(work));
}

void remove(const Work& work) {
  const std::lock_guard lock(list.mutex);
  list.living.erase(&work);
}

void note_dropped(const Work& work) {
  if (runtime::is_forked_child()) return;
  const std::lock_guard lock(list.mutex);
  const auto entry = list.living.extract(&work);
  if (entry && work.has_failed_unheard())
    list.failures.try_emplace(work.group.get(), entry.mapped().first, work.exception());
}

void finish_on_accelerator(c10::DeviceIndex index) {
  finish([&](const Facts& call) { return !call.device.is_cpu() && call.device.index() == index; });
}

void finish_group(const GroupStatus& group) {
  finish([&](const Facts& call) { return call.group.get() == &group; });
}

Works unfinished_batches(const GroupStatus& group) {
  Works batches = find_before(
      take_turn(), [&](const Facts& call) { return call.is_batch && call.group.get() == &group; });
  const auto is_completed = [](const auto& batch) { return batch->isCompleted(); };
  batches.erase(std::remove_if(batches.begin(), batches.end(), is_completed), batches.end());
  return batches;
}

void check_for_unheard_failures() {
  if (runtime::is_forked_child()) return;
  Turn last;  // take_turn() reads a thread-local object, which exit() has destroyed by now.
  last.order = {UINT64_MAX};
  for (const auto& work : find_before(last, [](const Facts&) { return true; })) {
    if (work->has_failed_unheard()) forbid_success(work->exception());
  }
  const std::lock_guard lock(list.mutex);
  for (const auto& [group, failure] : list.failures) {
    if (!group->has_told_of_failure) forbid_success(failure.second);
  }
}

}  // namespace pytorch_mpi::pending_calls
