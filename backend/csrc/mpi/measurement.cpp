// A rank that is kept from its core makes a link look slow, and never fast. So every figure here is
// the best of several, and the kernel's own count as well, since it goes on sending meanwhile.
#include "mpi/measurement.hpp"

#include <climits>
#include <cmath>

#include "core/codecs/speed.hpp"
#include "mpi/lockstep_trial.hpp"
#include "mpi/probe.hpp"
#include "mpi/tcp_meter.hpp"

namespace pytorch_mpi {
namespace {

// A probe grows until it outlasts a shaper's burst, TCP's slow start and several of the ticks in
// which the kernel counts. That size is then repeated.
constexpr size_t kSmallestProbe = 32 << 10, kLargestProbe = 8 << 20, kProbePiece = 480 << 10;
constexpr double kLongEnough = 0.04, kRoundTripsLongEnough = 6, kTick = 0.004;
// For a kernel that keeps no such count.
constexpr double kLongEnoughInAnyCase = 0.5;
constexpr double kSlowestRdma = 0.8e9;
constexpr int kLeastRepeats = 2, kMostRepeats = 12;
constexpr double kSecondsOfRepeats = 0.12;
// Up to 10 Gbit/s, the link is taken to be the limit.
constexpr double kSlowestForLockstep = 1.25e9;

struct Sample {
  double rate = INFINITY;
  double round_trip = 0;
  int connections = INT_MAX;
  double seconds = 0;
  bool is_long_enough = false;
};

// No connection counts if RDMA has carried the probe. Its delay is too short to matter.
Sample take_sample(Probe& probe, size_t bytes) {
  const TcpMeter meter;
  Sample sample{0, 0, 0, probe.time(bytes)};
  double busy = 0;
  for (const TcpMeter::Reading& connection : meter.read()) {
    if (connection.bytes_sent < bytes / 16) continue;
    ++sample.connections;
    sample.round_trip = std::max(sample.round_trip, connection.shortest_round_trip);
    busy = std::max(busy, connection.seconds_sending);
  }
  // Both times include the wait for the last answer.
  const double least = busy > 0 ? std::min(sample.seconds, busy + kTick) : sample.seconds;
  sample.rate = bytes / std::max(least - sample.round_trip, least / 2);
  sample.is_long_enough =
      busy >= std::max(kLongEnough, kRoundTripsLongEnough * sample.round_trip) ||
      sample.seconds >= kLongEnoughInAnyCase;
  return sample;
}

}  // namespace

Speeds measure_speeds(Handshake& handshake, Members& members, const MachineMap& machine_map,
                      MpiTransport& transport, Duration timeout) {
  std::optional<Probe> probe;
  if (machine_map.machine_of(members.rank())[0] == members.rank())
    probe.emplace(handshake, members, machine_map, transport, timeout, kProbePiece);

  Sample own;
  double best_rate = 0, seconds = 0;
  size_t bytes = kSmallestProbe;
  for (int repeats = 0; repeats < (seconds < kSecondsOfRepeats ? kMostRepeats : kLeastRepeats);) {
    if (probe) own = take_sample(*probe, bytes);
    bool is_final_size = repeats > 0 || bytes >= kLargestProbe;
    double longest = 0;
    for (const Sample& sample : handshake.exchange_values(own)) {
      is_final_size |= sample.is_long_enough;
      longest = std::max(longest, sample.seconds);
    }
    if (!is_final_size) {
      bytes *= 4;
      continue;
    }
    ++repeats;
    seconds += longest;
    best_rate = std::max(best_rate, own.rate);
  }
  // A link that is too slow for RDMA may have a kernel that keeps no count.
  const int links = std::max<int>(own.connections, best_rate < kSlowestRdma);
  Speeds speeds{best_rate, own.round_trip / 2, links, codecs::measure_speed()};
  speeds = slowest_of(handshake.exchange_values(speeds));
  speeds.outruns_cores =
      members.size() == 2 && speeds.links > 0 && speeds.rate > kSlowestForLockstep &&
      is_lockstep_faster(
          {handshake, members, machine_map, transport, timeout, kLargestPieceInLockstep}, handshake,
          transport, speeds);
  return speeds;
}

}  // namespace pytorch_mpi
