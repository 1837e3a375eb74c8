// Every algorithm gives the right result, on any number of ranks and with any delays.
#include "job.hpp"

namespace pytorch_mpi::tests {

TEST_CASE("every algorithm is right on 1 to 17 ranks") {
  for (int size = 1; size <= 17; ++size) {
    for (const Path path : paths_for(size)) {
      Job job(size, path, size);
      std::minstd_rand random(size);
      for (const Subject& subject : subjects_for(size)) {
        // Nothing, less than a word for each rank, either side of a piece, and many pieces.
        for (const size_t length : {0, 1, 8, 9, 8 * size + 1, 41 + 8 * size}) {
          Case test = Case{subject, size, length, static_cast<int>(random() % size)}.on(
              any_layout(size, random));
          if (path == Path::kNetwork && random() % 2) test.pieces_in_flight += random() % 8;
          test.goes_both_ways = random() % 2;
          for (Rank& rank : job.ranks) rank.start(test, kPatience, random() % 4 == 0);
          job.take_turns();
          REQUIRE_MESSAGE(job.is_right(), test.text());
        }
      }
    }
  }
}

TEST_CASE("every algorithm is right on a device with many times more pieces than slots") {
  for (const int size : {2, 3, 4}) {
    std::minstd_rand random(size);
    Job job(size, paths_for(size)[size % 2], size);
    for (const Subject& subject : subjects_for(size)) {
      if (subject.algorithm == algorithms::reduce_by_doubling) continue;  // It has one piece.
      // An all-reduce then has three stripes, of which the last is short.
      const size_t length = subject.kind == CallKind::kAllReduce ? 785 * size - 9 : 601;
      Case test = Case{subject, size, length, 1}.on(any_layout(size, random));
      if (size == 4) test.pieces_in_flight += random() % 3;
      test.goes_both_ways = size == 3;
      for (Rank& rank : job.ranks) rank.start(test, kPatience, true);
      job.take_turns();
      REQUIRE_MESSAGE(job.is_right(), test.text());
    }
  }
}

TEST_CASE("every algorithm is right on two ranks in lockstep") {
  Job job(2, Path::kNetwork, 2);
  std::minstd_rand random(2);
  for (const Subject& subject : subjects_for(2)) {
    if (subject.algorithm == algorithms::trade_in_pair) continue;  // It is for one machine.
    for (const size_t length : {0, 1, 8, 9, 17, 57}) {
      Case test{subject, 2, length, static_cast<int>(random() % 2)};
      test.pieces_in_flight = pieces_in_flight(in_lockstep());
      for (Rank& rank : job.ranks) rank.start(test, kPatience, random() % 2);
      job.take_turns();
      REQUIRE_MESSAGE(job.is_right(), test.text());
    }
  }
}

TEST_CASE("between machines, a device's pieces leave from the window and arrive in it") {
  for (const Subject& subject : subjects_for(4)) {
    if (subject.name != std::string("all_gather by ring")) continue;
    // With three on a machine, rank 2 talks only to rank 0.
    for (const int ranks_on_a_machine : {1, 3}) {
      Job job(4, Path::kNetwork, 1);
      const Case test = Case{subject, 4, 600, 0}.on(in_blocks(4, ranks_on_a_machine));
      for (Rank& rank : job.ranks) rank.start(test, kPatience, true);
      job.take_turns();
      REQUIRE(job.is_right());
      const Rank& rank = job.ranks[2];
      const auto share_in_window = [&](const Spans& spans) {
        const auto is_inside = [&](Span span) { return span.overlaps(rank.device.latest_window); };
        return std::count_if(spans.begin(), spans.end(), is_inside) / double(spans.size());
      };
      const auto& transport = static_cast<const InProcessTransport&>(*rank.transport);
      CHECK(share_in_window(transport.sent_from) == (ranks_on_a_machine == 1));
      // A piece that comes before its slot is free gets a buffer.
      CHECK((share_in_window(transport.received_in) > 0.9) == (ranks_on_a_machine == 1));
    }
  }
}

TEST_CASE("every algorithm is right on 64 and 256 ranks" * doctest::test_suite("slow")) {
  for (const int size : {64, 256}) {
    Job job(size, Path::kNetwork, size);
    for (const Subject& subject : subjects_for(size)) {
      const bool has_shares = subject.algorithm == algorithms::reduce_in_two_steps ||
                              subject.algorithm == algorithms::all_reduce_pairwise ||
                              subject.algorithm == algorithms::reduce_pairwise;
      const Case test = Case{subject, size,
                             has_shares   ? size + 7u
                             : size == 64 ? 9u
                                          : 3u,
                             size / 3}
                            .on(in_blocks(size, size == 64 ? 5 : 1));
      for (Rank& rank : job.ranks) rank.start(test, kPatience);
      job.take_turns();
      REQUIRE_MESSAGE(job.is_right(), test.text());
    }
  }
}

TEST_CASE("ranks in threads of their own may run ahead of each other") {
  for (const int size : {2, 3, 5, 8}) {
    for (const Path path : paths_for(size)) {
      Job(size, path, size).in_threads([&](Rank& rank) {
        std::minstd_rand shared(size), own(rank.members.rank() + 1);
        const std::vector<Subject> subjects = subjects_for(size);
        std::vector<MachineMap> layouts;
        while (layouts.size() < 7) layouts.push_back(any_layout(size, shared));
        for (int call = 0; call < 300; ++call) {
          const Case test = Case{subjects[shared() % subjects.size()], size, shared() % 200,
                                 static_cast<int>(shared() % size), 16u << shared() % 6}
                                .on(layouts[call % layouts.size()]);
          if (own() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
          rank.start(test, kPatience, own() % 4 == 0);
          CHECK_MESSAGE(rank.finish() == "", test.text());
          CHECK_MESSAGE(rank.part->is_right(), test.text());
        }
      });
    }
  }
}

TEST_CASE("a large all-reduce moves as few bytes as a ring, in pieces of one size") {
  for (const int size : {2, 3, 16, 64}) {
    constexpr size_t kPiece = 128;
    Job job(size, Path::kNetwork, size);
    const Topology topology{in_blocks(size, size), false, kPiece + 5};
    Case test{
        {"all_reduce", CallKind::kAllReduce, nullptr}, size, size * 3 * kPiece / sizeof(Word)};
    const Schedule schedule = choose(Part(test, 0).call, 0, topology);
    test.subject.algorithm = schedule.algorithm;
    test.piece_bytes = schedule.piece_bytes;
    for (Rank& rank : job.ranks) rank.start(test, kPatience);
    job.take_turns();
    REQUIRE(job.is_right());
    for (int peer = 1; peer < size; ++peer) {
      CHECK(job.network.link(0, peer).bytes == 2 * test.length * sizeof(Word) / size);
      CHECK(job.network.link(0, peer).largest_message == kPiece);
    }
  }
}

TEST_CASE("all ranks choose alike") {
  for (const int size : {1, 2, 3, 9}) {
    const Topology topologies[] = {
        {in_blocks(size, size), false, 1024},
        {in_blocks(size, size), true, 1024},
        {in_blocks(size, 1), false, 1 << 20, {1e8}},
        {in_blocks(size, 2), false, 1 << 20, {1e8}},
        {in_blocks(size, 1), false, 1 << 20, linked_at(1e8, 1e-3), Compression::kAuto}};
    for (const Subject& subject : subjects_for(size)) {
      for (const size_t length : {0, 1, 20, 21, 300, 30000}) {
        const Case test{subject, size, length, size - 1};
        const Part first_part(test, 0), last_part(test, size - 1);
        for (const Topology& topology : topologies) {
          const Schedule first = choose(first_part.call, 0, topology);
          const Schedule last = choose(last_part.call, size - 1, topology);
          const bool may_differ = subject.kind == CallKind::kAllToAll && topology.speeds.rate > 0;
          CHECK_MESSAGE((may_differ || first.name() == last.name()), test.text());
          CHECK_MESSAGE(first.pieces_in_flight == last.pieces_in_flight, test.text());
          CHECK_MESSAGE(first.piece_bytes == last.piece_bytes, test.text());
        }
      }
    }
  }
}

}  // namespace pytorch_mpi::tests
