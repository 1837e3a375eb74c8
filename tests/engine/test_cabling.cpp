// The ways along cables, and what the chosen algorithms put on each cable.
#include <map>
#include <numeric>

#include "core/base/cabling.hpp"
#include "traffic.hpp"

namespace pytorch_mpi::tests {
namespace {

using Cable = std::pair<int, int>;

// With one rank on each host.
Cabling cabled(int size, const std::vector<Cable>& cables) {
  std::vector<int> hosts(size);
  std::iota(hosts.begin(), hosts.end(), 0);
  std::vector<std::vector<std::string>> names(size);
  for (size_t i = 0; i < cables.size(); ++i) {
    for (const int end : {cables[i].first, cables[i].second})
      names[end].push_back(std::to_string(i));
  }
  return {hosts, names};
}

std::vector<Cable> any_ring(int size, std::minstd_rand& random) {
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::vector<Cable> cables;
  for (int i = 0; i < size; ++i) cables.emplace_back(order[i], order[(i + 1) % size]);
  return cables;
}

// In tensors, of the cable and direction that carry the most.
double busiest_cable(CallKind kind, int size, const Cabling& cabling) {
  std::vector<int> places;
  for (int rank = 0; rank < size; ++rank) places.push_back(cabling.place_in_walk(rank));
  const Topology topology{MachineMap(places), false, 512 << 10, {kGigabit},
                          Compression::kOff,  true};
  const size_t whole = size * (960 << 10);
  std::map<Cable, size_t> carried;
  for (int rank = 0; rank < size; ++rank) {
    std::vector<int> sent(size);
    for_each_step(call_of(kind, size, whole, false), topology, rank,
                  [&](const algorithms::Step& step, size_t bytes) {
                    if (!sends(step) || bytes == 0) return;
                    const int way = sent[step.peer]++ % Cabling::kWays;
                    for (int at = rank, next; at != step.peer; at = next)
                      carried[{at, next = cabling.next_hop(at, step.peer, way)}] += bytes;
                  });
  }
  size_t most = 0;
  for (const auto& [cable, bytes] : carried) most = std::max(most, bytes);
  return double(most) / whole;
}

}  // namespace

TEST_CASE("on any connected cabling, both ways are shortest and keep to the cables") {
  std::minstd_rand random;
  for (int trial = 0; trial < 60; ++trial) {
    const int size = 2 + random() % 10;
    std::vector<Cable> cables;
    for (int host = 1; host < size; ++host) cables.emplace_back(host, random() % host);
    for (int more = random() % 5; more > 0; --more)
      cables.emplace_back(random() % size, random() % size);
    // Floyd and Warshall's distances.
    std::vector<std::vector<int>> apart(size, std::vector<int>(size, size));
    for (const auto& [one, other] : cables) apart[one][other] = apart[other][one] = 1;
    for (int host = 0; host < size; ++host) apart[host][host] = 0;
    for (int by = 0; by < size; ++by) {
      for (auto& from : apart) {
        for (int to = 0; to < size; ++to) from[to] = std::min(from[to], from[by] + apart[by][to]);
      }
    }

    const Cabling cabling = cabled(size, cables);
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < size; ++to) {
        CHECK(cabling.needs_relay(from, to) == (apart[from][to] > 1));
        for (int way = 0; from != to && way < Cabling::kWays; ++way) {
          const int hop = cabling.next_hop(from, to, way);
          CHECK(apart[from][hop] == 1);
          CHECK((hop == to || cabling.relays(hop)));
          CHECK(apart[hop][to] == apart[from][to] - 1);
        }
      }
    }
  }
}

TEST_CASE("a host's lowest rank relays, and the last hop goes straight to the receiver") {
  // A line of three hosts, over which six ranks are dealt, and a host without cables.
  const Cabling cabling({0, 1, 2, 0, 1, 2, 6},
                        {{"a"}, {"a", "b"}, {"b"}, {"a"}, {"a", "b"}, {"b"}, {}});
  CHECK(cabling.next_hop(3, 5, 0) == 1);
  CHECK(cabling.next_hop(1, 5, 0) == 5);
  CHECK(cabling.next_hop(3, 4, 1) == 4);
  CHECK(cabling.next_hop(3, 0, 0) == 0);
  CHECK(cabling.next_hop(6, 5, 0) == 5);
  CHECK(cabling.place_in_walk(5) == 2);
  for (int rank = 0; rank < 7; ++rank) CHECK(cabling.relays(rank) == (rank == 1));
}

TEST_CASE("a ring's cables share the load evenly, in whatever order the hosts are listed") {
  std::minstd_rand random;
  for (const int size : {3, 4, 4, 5, 6, 6, 8}) {
    INFO(size, " hosts");
    const Cabling cabling = cabled(size, any_ring(size, random));
    // Each part goes as many hops as its owner is away, over 2 * size directed cables in all.
    double hops = 0;
    for (int other = 1; other < size; ++other) hops += std::min(other, size - other);
    const double scattered = hops / size / 2, gathered = (size - 1.0) / size / 2;
    using doctest::Approx;
    CHECK(busiest_cable(CallKind::kAllGather, size, cabling) == Approx(gathered));
    CHECK(busiest_cable(CallKind::kReduceScatter, size, cabling) == Approx(scattered));
    CHECK(busiest_cable(CallKind::kAllReduce, size, cabling) == Approx(scattered + gathered));
    CHECK(busiest_cable(CallKind::kBroadcast, size, cabling) == Approx(1));
  }
}

}  // namespace pytorch_mpi::tests
