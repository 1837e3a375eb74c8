// What the chosen algorithms put on the network, against the formulas of the performance page.
#include <cmath>

#include "traffic.hpp"

namespace pytorch_mpi::tests {
namespace {

struct Traffic {
  std::vector<size_t> sent, received;  // By each machine's leader.
  size_t most_senders = 0;             // That some machine gets data from.
};

Traffic traffic_of(const Call& call, const MachineMap& machine_map) {
  const Topology topology{machine_map, false, 512 << 10, {kGigabit}};
  Traffic traffic{std::vector<size_t>(machine_map.size()), std::vector<size_t>(machine_map.size())};
  std::vector<std::vector<bool>> senders(machine_map.size(), std::vector<bool>(machine_map.size()));
  for (int rank = 0; rank < machine_map.size(); ++rank) {
    const int from = machine_map.machine_of(rank)[0];
    for_each_step(call, topology, rank, [&](const Step& step, size_t bytes) {
      const int to = machine_map.machine_of(step.peer)[0];
      if (!sends(step) || bytes == 0 || to == from) return;
      traffic.sent[from] += bytes;
      traffic.received[to] += bytes;
      senders[to][from] = true;
    });
  }
  for (const std::vector<bool>& row : senders) {
    traffic.most_senders =
        std::max<size_t>(traffic.most_senders, std::count(row.begin(), row.end(), true));
  }
  return traffic;
}

void check_busiest(const Traffic& traffic, size_t bytes) {
  CHECK(*std::max_element(traffic.sent.begin(), traffic.sent.end()) == bytes);
  CHECK(*std::max_element(traffic.received.begin(), traffic.received.end()) == bytes);
}

}  // namespace

TEST_CASE("a machine's link carries what the formulas say") {
  for (const auto& [m, k] :
       {std::pair<size_t, size_t>{3, 1}, {4, 1}, {16, 1}, {256, 1}, {2, 4}, {4, 2}, {8, 8}}) {
    const size_t n = m * k, part = n > 16 ? 8 << 10 : 200 << 10, S = n * part;
    for (const MachineMap& machine_map : {in_blocks(n, k), dealt_round(n, m)}) {
      INFO(n, " ranks on ", m, " machines, consecutive: ", machine_map.is_consecutive());
      const size_t gathered = S / m * (m - 1), exchanged = k * gathered;
      const Traffic ring = traffic_of(call_of(CallKind::kAllGather, n, S), machine_map);
      check_busiest(ring, gathered);
      CHECK(ring.most_senders == 1);
      check_busiest(traffic_of(call_of(CallKind::kReduceScatter, n, S), machine_map), exchanged);
      check_busiest(traffic_of(call_of(CallKind::kAllToAll, n, S), machine_map), exchanged);
      check_busiest(traffic_of(call_of(CallKind::kAllReduce, n, S, false), machine_map),
                    exchanged + gathered);
      check_busiest(traffic_of(call_of(CallKind::kBroadcast, n, n << 18), machine_map), n << 18);
      if (k == 1) {
        const Traffic reduced = traffic_of(call_of(CallKind::kReduce, n, S), machine_map);
        CHECK(reduced.received[n / 2 + 1] == 2 * gathered);
        break;
      }

      const Traffic folded = traffic_of(call_of(CallKind::kAllReduce, n, S), machine_map);
      check_busiest(folded, !machine_map.is_consecutive() ? exchanged + gathered
                            : m == 2                      ? S
                                                          : 2 * S);
      if (machine_map.is_consecutive()) CHECK(folded.most_senders == 1);
    }
  }
}

TEST_CASE("a rank is never further ahead of what it has received than a port can queue") {
  for (const int size : {3, 4, 8, 16}) {
    const Topology topology{in_blocks(size, 1), false, 512 << 10, {kGigabit}};
    for (const CallKind kind : {CallKind::kAllReduce, CallKind::kAllGather,
                                CallKind::kReduceScatter, CallKind::kAllToAll}) {
      const Call call = call_of(kind, size, size * (4800 << 10));
      const long piece = choose(call, 0, topology).piece_bytes;
      long ahead = 0, furthest = 0;
      for_each_step(call, topology, 1, [&](const Step& step, long bytes) {
        if (sends(step)) furthest = std::max(furthest, ahead += bytes);
        if (step.kind == Step::kReceive) ahead -= bytes;
        if (step.kind == Step::kAwait) ahead -= piece;
      });
      CHECK_MESSAGE(furthest > piece, name_of(kind));
      CHECK_MESSAGE(furthest <= 128000, name_of(kind));
      CHECK(ahead == 0);
    }
  }
}

TEST_CASE("with a delay, a rank is ahead by at least what the link holds") {
  for (const int size : {2, 3, 8}) {
    for (const double delay : {0.5e-3, 1e-3, 2e-3}) {
      const Topology topology{in_blocks(size, 1), false, 512 << 10, {kGigabit, delay}};
      for (const CallKind kind :
           {CallKind::kAllReduce, CallKind::kAllGather, CallKind::kReduceScatter}) {
        const Call call = call_of(kind, size, size * (4800 << 10));
        const long piece = choose(call, 0, topology).piece_bytes;
        long ahead = 0, furthest = 0;
        for_each_step(call, topology, 1, [&](const Step& step, long bytes) {
          if (sends(step)) furthest = std::max(furthest, ahead += bytes);
          if (step.kind == Step::kReceive) ahead -= bytes;
          if (step.kind == Step::kReduce) ahead -= (size - 1) * bytes;
        });
        INFO(name_of(kind), " on ", size, " ranks at ", delay);
        CHECK(furthest >= kGigabit * delay + 2 * piece);
        // A round has up to two pieces for each peer.
        CHECK(furthest <= (size == 2 ? 4 : 2) * kGigabit * delay + 2 * size * piece);
        CHECK(ahead == 0);
      }
    }
  }
}

TEST_CASE("behind a switch, only pieces that surely shrink get a wider window") {
  const auto window = [](int size, Compression setting, size_t word_bytes) {
    static const FloatFormat kFloats{};
    Call call = call_of(CallKind::kAllReduce, size, 16 << 20);
    call.word_bytes = word_bytes;
    call.kernel.floats = &kFloats;
    const Topology topology{in_blocks(size, 1), false, 512 << 10, linked_at(kGigabit, 2e-3),
                            setting};
    return choose(call, 0, topology).pieces_in_flight;
  };
  for (const int size : {3, 4, 8}) {
    const size_t plain = window(size, Compression::kOff, 4);
    CHECK(window(size, Compression::kAuto, 2) > plain);
    CHECK(window(size, Compression::kAuto, 4) == plain);
    CHECK(window(size, Compression::kAuto, 1) == plain);
    CHECK(window(size, Compression::kInt8, 2) == plain);
  }
  CHECK(window(2, Compression::kAuto, 4) > window(2, Compression::kOff, 4));
}

TEST_CASE("in lockstep, a rank sends a piece only when it has the other's last one") {
  for (const CallKind kind : {CallKind::kAllReduce, CallKind::kAllGather, CallKind::kReduceScatter,
                              CallKind::kAllToAll}) {
    for (const size_t mebibytes : {1, 2, 3, 4, 8, 64}) {
      INFO(name_of(kind), " of ", mebibytes, " MiB");
      int ahead = 0, furthest = 0, pieces = 0;
      bool is_awaited = false;
      for_each_step(call_of(kind, 2, mebibytes << 20), in_lockstep(), 1,
                    [&](const Step& step, size_t bytes) {
                      if (sends(step) && bytes) furthest = std::max(furthest, ++ahead), ++pieces;
                      if (step.kind == Step::kReceive && bytes) --ahead;
                      if (step.kind == Step::kAwait) --ahead, is_awaited = true;
                      if (step.kind == Step::kReduce && !is_awaited) --ahead;
                    });
      CHECK(furthest == 1);
      CHECK(ahead == 0);
      if (kind == CallKind::kAllReduce) CHECK(pieces == divide_up(mebibytes, 2));
    }
  }
}

TEST_CASE("a small call takes one step on up to 16 ranks, and then one for each doubling") {
  for (const int size : {3, 16, 17, 32, 33, 100, 256}) {
    const Topology topology{in_blocks(size, 1), false, 512 << 10, {kGigabit}};
    const Call barrier{{CallKind::kBarrier}, {}, {}, Spans(size), Spans(size)};
    for (const Call& call : {barrier, call_of(CallKind::kAllReduce, size, 8)}) {
      // A step is over when the rank, having sent, has to wait.
      int messages = 0, steps = 0;
      bool has_sent = false;
      for_each_step(call, topology, size / 2, [&](const Step& step, size_t) {
        const bool waits =
            step.kind == Step::kReceive || step.kind == Step::kReduce || step.kind == Step::kAppend;
        messages += sends(step);
        steps += waits && has_sent;
        if (waits || sends(step)) has_sent = !waits;
      });
      const int doublings = std::ceil(std::log2(size));
      CHECK(steps == (size <= 16 ? 1 : doublings));
      CHECK(messages == (size <= 16 ? size - 1 : doublings));
    }
  }
}

TEST_CASE("the root of a large gather asks for two pieces at a time") {
  constexpr int kSize = 8;
  Call call = call_of(CallKind::kGather, kSize, kSize * (960 << 10));
  call.signature.root = 3;
  const Topology topology{in_blocks(kSize, 1), false, 512 << 10, {kGigabit}};
  int asked = 0, most = 0;
  for_each_step(call, topology, 3, [&](const Step& step, size_t) {
    asked += sends(step) - (step.kind == Step::kReceive);
    most = std::max(most, asked);
  });
  CHECK(asked == 0);
  CHECK(most == 2);
}

TEST_CASE("pieces grow with the link's rate, up to the setting") {
  const Call call = call_of(CallKind::kAllReduce, 4, 64 << 20);
  const auto piece_at = [&](double rate) {
    return choose(call, 0, {in_blocks(4, 1), false, 512 << 10, {rate}}).piece_bytes;
  };
  CHECK(piece_at(kGigabit / 10) == piece_at(kGigabit));
  CHECK(piece_at(2.5 * kGigabit) > 2 * piece_at(kGigabit));
  CHECK(piece_at(100 * kGigabit) == 512 << 10);
}

}  // namespace pytorch_mpi::tests
