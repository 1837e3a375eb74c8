// Ranks that stop, and ranks whose calls differ.
#include <set>

#include "job.hpp"

namespace pytorch_mpi::tests {
namespace {

// A rank that is stuck then gives up at once.
constexpr std::chrono::nanoseconds kNoPatience{1};

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// Returns whether the rank had to stop. Every other one must have the right result or time out.
// Each then frees its spans while the rest go on, so AddressSanitizer sees any later use.
bool stop_after(size_t steps, int stopping, const Case& test, Path path) {
  INFO(test.text(), ", rank ", stopping, " stops after ", steps);
  Job job(test.size, path, steps + 1);
  Rank& stopped = job.ranks[stopping];
  stopped.most_steps = steps;
  for (Rank& rank : job.ranks) rank.start(test, kNoPatience);
  job.take_turns();
  if (stopped.steps_taken < steps) {
    REQUIRE(job.is_right());
    return false;
  }
  for (Rank& rank : job.ranks) {
    if (&rank == &stopped) continue;
    if (rank.executor.is_finished()) {
      REQUIRE(rank.part->is_right());
    } else {
      REQUIRE(contains(rank.finish(), "timed out"));
    }
    rank.part.reset();
    rank.most_steps = rank.steps_taken;
  }
  // It wakes up, and must take nothing from the memory that the others have freed.
  stopped.most_steps = SIZE_MAX;
  for (Rank& rank : job.ranks) rank.executor.progress();
  job.take_turns();
  if (stopped.executor.is_finished()) REQUIRE(stopped.part->is_right());
  return true;
}

// Runs the calls as `choose` would, and returns each rank's error.
std::vector<std::string> errors_of(const std::vector<Case>& calls, Path path,
                                   void (*change)(Signature&) = nullptr) {
  const int size = calls.size();
  const Topology topology =
      path == Path::kSharedMemory
          ? Topology{in_blocks(size, size), true, 128}
          : Topology{*calls[0].machine_map, false, calls[0].length > 1000 ? 1u << 20 : 128u};
  std::vector<std::string> errors(size);
  Job(size, path, 1).in_threads([&](Rank& rank) {
    const int own = rank.members.rank();
    Call& call = rank.part.emplace(calls[own], own).call;
    if (change && own == size - 1) change(call.signature);
    rank.executor.start(call, choose(call, own, topology), kPatience);
    errors[own] = rank.finish();
  });
  return errors;
}

bool only_sends(const Case& test, int rank) {
  const CallKind kind = test.subject.kind;
  if (kind == CallKind::kBroadcast || kind == CallKind::kScatter) return rank == test.root;
  return (kind == CallKind::kGather || kind == CallKind::kReduce) && rank != test.root;
}

void require_difference(const std::vector<Case>& calls, Path path,
                        void (*change)(Signature&) = nullptr) {
  INFO(calls.front().text(), " against ", calls.back().text());
  const std::vector<std::string> errors = errors_of(calls, path, change);
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    if (errors[rank].empty() && only_sends(calls[rank], rank)) continue;
    REQUIRE_MESSAGE(contains(errors[rank], "the ranks' calls differ:\n  rank "), errors[rank]);
    REQUIRE(contains(errors[rank], "rank " + std::to_string(calls.size() - 1) + " called "));
  }
}

std::vector<Case> with_odd_one_out(const Case& usual, const Case& odd) {
  std::vector<Case> calls(usual.size - 1, usual);
  calls.push_back(odd);
  return calls;
}

void stop_at_each_step(int fewest_ranks, int most_ranks) {
  for (int size = fewest_ranks; size <= most_ranks; ++size) {
    std::minstd_rand random(size);
    for (const Path path : paths_for(size)) {
      for (const Subject& subject : subjects_for(size)) {
        // Small groups get enough pieces to fill the queues.
        const Case test =
            Case{subject, size, size <= 4 ? 41u : 5u, static_cast<int>(random() % size)}.on(
                any_layout(size, random));
        const int stopping = random() % 2 ? test.root : random() % size;
        size_t steps = 0;
        while (stop_after(steps, stopping, test, path)) ++steps;
        CHECK(steps > 0);
      }
    }
  }
}

}  // namespace

TEST_CASE("a rank may stop at each step, on 2 to 6 ranks") {
  stop_at_each_step(2, 6);
}

TEST_CASE("a rank may stop at each step, on 7 to 17 ranks" * doctest::test_suite("slow")) {
  stop_at_each_step(7, 17);
}

// Each of their hundreds of steps would take too long.
TEST_CASE("a rank may stop at a seeded step, on 64 and 256 ranks" * doctest::test_suite("slow")) {
  for (const int size : {64, 256}) {
    std::minstd_rand random(size);
    std::set<algorithms::Algorithm*> tried;
    for (const Subject& subject : subjects_for(size)) {
      if (!tried.insert(subject.algorithm).second) continue;
      const Case test{subject, size, 1, static_cast<int>(random() % size)};
      const int steps = subject.algorithm == algorithms::reduce_by_doubling ? 12 : size;
      CHECK(stop_after(random() % steps, test.root, test, Path::kNetwork));
    }
  }
}

TEST_CASE("a time-out names the missing ranks, and so does an exit") {
  Job job(4, Path::kNetwork, 1);
  const Case barrier{subjects_for(4)[0], 4, 0};
  job.ranks[0].start(barrier, kNoPatience);
  job.ranks[2].start(barrier, kPatience);
  job.take_turns();
  CHECK(contains(job.ranks[0].finish(), "waiting for ranks 1, 3."));
  job.network.exited[3] = true;
  CHECK(contains(job.ranks[2].finish(), "rank 3 exited without taking part"));
}

TEST_CASE("every rank that receives learns of a call that differs") {
  for (const int size : {2, 3}) {
    // One subject for each kind of call.
    std::vector<Subject> kinds;
    for (const int index : {0, 1, 2, 3, 4, 5, 7, 9, 11}) kinds.push_back(subjects_for(size)[index]);
    for (const Path path : paths_for(size)) {
      for (const Subject& kind : kinds) {
        // Small, so that a rank that only sends does not wait for one that has only sent too.
        const Case usual{kind, size, 3};
        for (const Subject& other : kinds) {
          if (other.kind == kind.kind) continue;
          const Case odd{other, size, 3};
          // Without a receiver on one side, the others wait for the time-out or its next call.
          if (only_sends(usual, 0) && only_sends(odd, size - 1)) continue;
          require_difference(with_odd_one_out(usual, odd), path);
        }
        if (kind.kind == CallKind::kBarrier) continue;
        const std::vector<Case> same(size, usual);
        require_difference(same, path, [](Signature& call) { call.type = 1; });
        require_difference(same, path, [](Signature& call) { call.operation = Operation::kMax; });
        // A scatter's parts may differ in size, so only its root and the last rank disagree.
        if (kind.kind == CallKind::kScatter && size > 2) continue;
        // By a word, and by whole pieces.
        for (const auto& [first, last] : {std::pair(3u, 6u), {96u, 384u}, {384u, 96u}, {96u, 0u}}) {
          require_difference(with_odd_one_out({kind, size, first}, {kind, size, last}), path);
        }
      }
    }
  }
}

TEST_CASE("ranks learn of a large call that differs, whichever schedule each takes") {
  const std::vector<Subject> all = subjects_for(4);
  for (const MachineMap& machine_map : {in_blocks(4, 1), in_blocks(4, 2)}) {
    for (const Subject& kind : {all[1], all[4], all[7], all[11]}) {
      const Case usual = Case{kind, 4, 30000}.on(machine_map);
      for (const size_t length : {3, 30003}) {
        require_difference(with_odd_one_out(usual, {kind, 4, length}), Path::kNetwork);
      }
      for (const Subject& other : {all[0], all[1], all[4], all[7], all[11]}) {
        if (other.kind == kind.kind) continue;
        require_difference(with_odd_one_out(usual, {other, 4, 30000}), Path::kNetwork);
      }
    }
  }
}

TEST_CASE("ranks learn of a call that differs from one by doubling") {
  const std::vector<Subject> all = subjects_for(17);
  const Case barrier{all[0], 17, 0};
  require_difference(with_odd_one_out(barrier, {all[1], 17, 1}), Path::kNetwork);
  require_difference(with_odd_one_out({all[1], 17, 1}, barrier), Path::kNetwork);
  require_difference(with_odd_one_out({all[7], 17, 0}, {all[7], 17, 2}), Path::kNetwork);
}

TEST_CASE("a time-out of a schedule for a switch names the missing rank alone") {
  using namespace algorithms;
  for (const Subject& subject : subjects_for(6)) {
    if (!std::set{reduce_scatter_pairwise, all_gather_by_ring, all_reduce_pairwise,
                  all_reduce_by_chain}
             .count(subject.algorithm))
      continue;
    Job job(6, Path::kNetwork, 1);
    const Case test{subject, 6, 200};
    for (const int rank : {0, 1, 2, 4, 5}) job.ranks[rank].start(test, kNoPatience);
    job.take_turns();
    for (const int rank : {0, 1, 2, 4, 5})
      CHECK(contains(job.ranks[rank].finish(), "waiting for rank 3."));
  }
}

TEST_CASE("a time-out of a doubling names the missing rank, and not those that wait for it") {
  Job job(17, Path::kNetwork, 1);
  const Case test{{"barrier", CallKind::kBarrier, algorithms::reduce_by_doubling}, 17, 0};
  job.in_threads([&](Rank& rank) {
    if (rank.members.rank() == 11) return;
    rank.start(test, std::chrono::seconds(2));
    CHECK(contains(rank.finish(), "waiting for rank 11."));
  });
}

TEST_CASE("a time-out of a pairwise all-to-all has the missing rank among those it names") {
  Job job(8, Path::kNetwork, 1);
  const Case test{{"all_to_all", CallKind::kAllToAll, algorithms::exchange_pairwise}, 8, 200};
  for (int rank = 0; rank < 7; ++rank) job.ranks[rank].start(test, kNoPatience);
  job.take_turns();
  for (int rank = 0; rank < 7; ++rank) CHECK(contains(job.ranks[rank].finish(), " 7. Check"));
}

TEST_CASE("ranks that each take the other for the root do not wait for the time-out") {
  const Subject broadcast = subjects_for(2)[5];
  for (const Path path : paths_for(2)) {
    require_difference({{broadcast, 2, 3, 1}, {broadcast, 2, 3, 0}}, path);
  }
}

}  // namespace pytorch_mpi::tests
