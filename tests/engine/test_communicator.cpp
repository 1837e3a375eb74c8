// The order of requests, and how they end, with several threads at once.
#include "communicators.hpp"

namespace pytorch_mpi::tests {
namespace {

struct OrderObserver final : Observer {
  void on_start(const Request& request) override { events.push_back(request.id); }
  void on_end(const Request& request) override {
    events.push_back(request.id);
    bytes_at_end = bytes;
  }
  void on_sent(const BytesSent& sent) override { bytes += sent.plain; }

  std::vector<uint64_t> events;
  size_t bytes = 0, bytes_at_end = 0;
};

const Spans kNothingForTwo(2);
const Call kBarrier{{CallKind::kBarrier}, {}, {}, kNothingForTwo, kNothingForTwo};

}  // namespace

TEST_CASE("collectives from several threads run by their numbers, beside sends and receives") {
  constexpr int kThreads = 3, kCalls = 12;
  for (unsigned seed = 1; seed <= 6; ++seed) {
    const int size = 2 + seed % 2;
    const auto observer = std::make_shared<OrderObserver>();
    {
      Communicators group(size, seed, observer);
      // Each thread is like a callback, which holds its position from when it is added.
      std::vector<std::unique_ptr<Reservation>> reservations;
      for (int index = 0; index < size * kThreads; ++index)
        reservations.push_back(
            group[index / kThreads].reserve(SequenceNumber{uint64_t(index % kThreads)}.end()));

      side_by_side(size * kThreads, [&](int index) {
        const int rank = index / kThreads, thread = index % kThreads;
        std::minstd_rand random(1000 * seed + index);
        std::deque<Part> parts;
        std::deque<Words> sent, received;
        std::vector<Requested> requests;
        const auto drive_somehow = [&](Requested request, bool may_wait) {
          may_wait&& random() % 3 == 0 ? request -> wait()
                                       : request->poll(random() % 3, random() % 2);
          requests.push_back(std::move(request));
          dawdle(random);
        };
        for (int call = 0; call < kCalls; ++call) {
          // Each has a length of its own, so ranks that swapped two would fail.
          const size_t number = thread * kCalls + call;
          Collective next = collective(parts.emplace_back(all_reduce(size, 1 + number), rank).call,
                                       {uint64_t(thread), {uint64_t(call)}});
          next.id = number;
          drive_somehow(group[rank].post(std::move(next)), true);
          sent.emplace_back(1 + number, 1000 * rank + number);
          drive_somehow(group[rank].post(send_to((rank + 1) % size, sent.back(), thread)), false);
          received.emplace_back(1 + number);
          drive_somehow(
              group[rank].post(receive_from((rank + size - 1) % size, received.back(), thread)),
              true);
        }
        reservations[index].reset();
        for (const Requested& request : requests)
          CHECK((random() % 2 ? outcome(request) : outcome_unattended(request)) == "");
        for (int call = 0; call < kCalls; ++call) {
          const size_t number = thread * kCalls + call;
          CHECK(parts[call].is_right());
          CHECK(received[call] == Words(1 + number, 1000 * ((rank + size - 1) % size) + number));
        }
      });
    }
    std::vector<uint64_t> expected;
    for (int event = 0; event < 2 * kThreads * kCalls; ++event) expected.push_back(event / 2);
    CHECK(observer->events == expected);
    constexpr size_t kWords = kThreads * kCalls * (kThreads * kCalls + 1) / 2;
    if (size == 2) CHECK(observer->bytes_at_end == kWords * sizeof(Word));
  }
}

TEST_CASE("a reservation holds back later collectives until it moves, or the rank exits") {
  Communicators group(2);
  const auto reservation = group[0].reserve({1});
  std::vector<Requested> own;
  for (const uint64_t number : {2, 4}) {
    own.push_back(in_background(group[0].post(collective(kBarrier, {number}))));
    in_background(group[1].post(collective(kBarrier, {number})));
  }
  CHECK(!own[0]->wait(kShort));
  reservation->move_to({3});
  CHECK(outcome_unattended(own[0]) == "");
  CHECK(!own[1]->wait(kShort));
  CHECK(!group.gates[0].close_if_empty());
  group.network.exited[0] = true;
  CHECK(outcome_unattended(own[1]) == "");
  wait_until([&] { return group.gates[0].is_empty(); });
}

TEST_CASE("nothing passes a pinned collective, or holds it up") {
  const auto observer = std::make_shared<OrderObserver>();
  {
    Communicators group(2, 1, observer);
    const auto post = [&](uint64_t number, bool is_pinned) {
      Collective next = collective(kBarrier, {number});
      next.id = number;
      next.is_pinned = is_pinned;
      return in_background(group[0].post(std::move(next)));
    };
    post(1, false);
    post(5, true);
    const auto reservation = group[0].reserve({2});
    const Requested last = post(3, false);
    for (const uint64_t number : {1, 2, 3})
      in_background(group[1].post(collective(kBarrier, {number})));
    CHECK(outcome(last) == "");
  }
  CHECK(observer->events == std::vector<uint64_t>{1, 1, 5, 5, 3, 3});
}

TEST_CASE("a collective times out whether or not a thread waits, and later ones fail with it") {
  for (const auto finish : {outcome, outcome_unattended}) {
    Communicators group(2);
    auto part = std::make_unique<Part>(all_reduce(2, 3), 0);
    const Requested first = in_background(group[0].post(collective(part->call, {1}, kShort)));
    const Requested second = in_background(group[0].post(collective(kBarrier, {2})));
    CHECK(starts_with(finish(first), "timed out after 0.03 s waiting for rank 1."));
    part.reset();
    CHECK(finish(second) == what_of(first->error()));
    CHECK_THROWS_AS(std::rethrow_exception(second->error()), EarlierFailure);
    CHECK(group[0].has_failed());
  }
}

TEST_CASE("a collective behind a reservation times out only once a thread waits for it") {
  Communicators group(2);
  const auto reservation = group[0].reserve({1});
  const Requested held = in_background(group[0].post(collective(kBarrier, {2}, kShort)));
  std::this_thread::sleep_for(5 * kShort);
  CHECK(!held->test());
  CHECK(starts_with(outcome(held), "timed out after 0.03 s waiting for a future's callback"));
  CHECK(group[0].has_failed());
}

TEST_CASE("reservations that come and go do not put off a collective's time-out") {
  Communicators group(2);
  const Requested request = in_background(group[0].post(collective(kBarrier, {1}, kShort)));
  wait_until([&] { return group[0].reserve({2}), request->poll(1); });
  CHECK(starts_with(outcome(request), "timed out"));
}

TEST_CASE("cancelling a collective cancels what it waits for, so that the rank can exit") {
  Communicators group(2);
  Words room(1);
  const Requested receive = in_background(group[0].post(receive_from(1, room)));
  Collective behind = collective(kBarrier, {1});
  behind.prerequisites = {receive};
  const Requested request = group[0].post(std::move(behind));
  CHECK(!request->wait(kShort));
  request->cancel("it was cancelled.");
  CHECK(outcome_unattended(receive) == "it was cancelled.");
  wait_until([&] { return group.gates[0].is_empty(); });
}

TEST_CASE("a receive's time-out counts from the wait, and a limit takes its place") {
  for (const bool waits_in_background : {false, true}) {
    Communicators group(2);
    Words room(3), words(3, 7);
    const Requested receive = in_background(group[0].post(receive_from(1, room, 0, kShort)));
    CHECK(!receive->wait(5 * kShort));
    if (waits_in_background) receive->wait_in_background();
    CHECK(starts_with((waits_in_background ? outcome_unattended : outcome)(receive),
                      "timed out after 0.03 s."));
    CHECK(receive->name() == "recv from rank 1 with tag 0");

    in_background(group[1].post(send_to(0, words)));
    CHECK(outcome(group[0].post(receive_from(kAnySource, room))) == "");
    CHECK(room == words);
  }
}

TEST_CASE("a send that another thread cancels arrives whole or fails, and is free to go") {
  int arrivals = 0;
  for (unsigned seed = 1; seed <= 60; ++seed) {
    Communicators group(2, seed);
    Words words(200, seed), room(200);
    const Requested send = in_background(group[0].post(send_to(1, words)));
    Requested receive;
    side_by_side(3, [&](int thread) {
      std::minstd_rand random(1000 * seed + thread);
      for (int times = random() % 20; times > 0; --times) dawdle(random);
      if (thread == 0 && seed % 10) send->cancel("it was cancelled.");
      if (thread == 1) receive = in_background(group[1].post(receive_from(0, room)));
      if (thread == 2) send->wait(), words = Words();
    });
    if (send->error()) {
      CHECK(outcome(send) == "it was cancelled.");
      receive->cancel("it was cancelled too.");
      CHECK(outcome(receive) != "");
    } else {
      CHECK(outcome(receive) == "");
      CHECK(room == Words(200, seed));
      ++arrivals;
    }
    // What the two have yet to say to each other would keep their threads.
    group[0].abort();
    group[1].abort();
  }
  CHECK((6 <= arrivals && arrivals < 60));
}

TEST_CASE("cancelling a collective, or aborting, ends all that several threads wait for") {
  for (unsigned seed = 1; seed <= 18; ++seed) {
    Communicators group(2, seed);
    Words room(1);
    const Requested requests[] = {group[0].post(collective(kBarrier, {1})),
                                  group[0].post(collective(kBarrier, {2})),
                                  group[0].post(receive_from(1, room))};
    const std::string cause = seed % 3 == 2 ? "the group was aborted." : "it was cancelled.";
    side_by_side(4, [&](int thread) {
      std::minstd_rand random(1000 * seed + thread);
      for (int times = random() % 8; times > 0; --times) dawdle(random);
      if (thread < 3) {
        CHECK(outcome(requests[thread]) == cause);
      } else if (seed % 3 == 2) {
        group[0].abort();
      } else {
        requests[seed % 3]->cancel(cause);
        requests[2]->cancel(cause);
      }
    });
    CHECK(outcome(group[0].post(collective(kBarrier, {3}))) == cause);
  }
}

TEST_CASE("an interrupt cancels what the thread waits for") {
  Communicators group(2);
  Words room(1);
  const auto before = std::exchange(is_interrupted, [] { return true; });
  CHECK(outcome(group[0].post(collective(kBarrier, {1}))) == kInterrupted);
  CHECK(outcome(group[0].post(receive_from(1, room))) == kInterrupted);
  is_interrupted = before;
}

TEST_CASE("the progress thread takes over from a waiter that is kept from polling") {
  static std::atomic<bool> is_stuck;
  Communicators group(2);
  const Requested barrier = group[0].post(collective(kBarrier, {1}));
  barrier->poll(0);
  const auto before = std::exchange(is_interrupted, [] {
    is_stuck = true;
    wait_until([] { return !is_stuck; });
    return false;
  });
  std::thread waiter([&] { barrier->wait(); });
  wait_until([] { return is_stuck.load(); });
  in_background(group[1].post(collective(kBarrier, {1})));
  CHECK(outcome_unattended(barrier) == "");
  is_stuck = false;
  waiter.join();
  is_interrupted = before;
}

TEST_CASE("calls that differ fail the group, and one that all ranks refuse does not") {
  Communicators group(2);
  side_by_side(2, [&](int rank) {
    const auto refuse = [](Call&) -> bool { throw RefusedError("no."); };
    CHECK(outcome(group[rank].post(Collective{"refused", kPatience, {1}, refuse})) == "no.");
    CHECK(outcome(group[rank].post(collective(kBarrier, {2}))) == "");
    const Part part(all_reduce(2, 1 + rank), rank);
    const Requested differing = group[rank].post(collective(part.call, {3}));
    CHECK(starts_with(outcome(differing), "the ranks' calls differ"));
    CHECK(differing->was_abandoned());
    CHECK(group[rank].has_failed());
  });
}

TEST_CASE("a collective waits for its prerequisites by their time-outs, and fails with them") {
  for (const bool is_sent : {true, false}) {
    Communicators group(2);
    Words room(1), words(1, 5);
    const Requested receive = in_background(
        group[0].post(receive_from(1, room, 0, is_sent ? Duration(kPatience) : 3 * kShort)));
    Collective behind{"behind", kShort, {1}, [&](Call&) { return room[0] *= 2, false; }, {receive}};
    const Requested request = in_background(group[0].post(std::move(behind)));
    std::this_thread::sleep_for(3 * kShort);
    if (is_sent) in_background(group[1].post(send_to(0, words)))->wait();
    const std::string error = outcome_unattended(request);
    CHECK((is_sent ? error == ""
                   : starts_with(error, "recv from rank 1 with tag 0 failed: timed out")));
    CHECK(room[0] == (is_sent ? 10 : 0));
  }
}

}  // namespace pytorch_mpi::tests
