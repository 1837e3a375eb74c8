// Measures the links between a group's machines.
#pragma once

#include "core/base/machine_map.hpp"
#include "core/executor/buffers.hpp"
#include "mpi/handshake.hpp"
#include "mpi/link_delay.hpp"

namespace pytorch_mpi {

// A *probe* grows until it takes long enough to outlast a shaper's burst and the ranks' unequal
// starts. A rank that is kept from its core can only make one slower, so each link's best counts.
constexpr size_t kSmallestProbe = 32 << 10;
constexpr size_t kLargestProbe = 8 << 20;
constexpr double kLongEnough = 0.008;
constexpr int kProbesOfASize = 3;
constexpr size_t kProbePiece = 480 << 10;

class Probe final : private ReceiveBuffers {
 public:
  Probe(Handshake& handshake, Members& members, const MachineMap& machine_map, Transport& transport,
        Duration timeout)
      : handshake_(handshake),
        members_(members),
        transport_(transport),
        next_(machine_map.machine_of(members.rank(), 1)[0]),
        previous_(machine_map.machine_of(members.rank(), -1)[0]),
        on_host_{nullptr, false, bounded(timeout)},
        buffers_([] {}),
        filler_(buffers_.take(kProbePiece, on_host_)) {
    std::fill_n(filler_.bytes.data, filler_.bytes.size, std::byte{0});
  }

  // Returns the seconds in which `bytes` came from the previous machine, while as many left.
  double time(size_t bytes) try {
    const auto start = Clock::now();
    auto arrival = start;
    size_t sent = 0, received = 0;
    Deadline deadline(members_, on_host_.timeout);
    for (Backoff backoff;;) {
      while (sent < bytes && transport_.has_room(next_)) {
        const size_t piece = std::min(bytes - sent, kProbePiece);
        transport_.send(next_, {0, static_cast<uint32_t>(piece), false, {}}, filler_);
        sent += piece;
      }
      for (const Message* message; (message = transport_.peek(previous_));) {
        received += message->header.bytes;
        transport_.release(previous_);
        arrival = Clock::now();
      }
      if (received == bytes && sent == bytes && transport_.is_flushed(next_)) break;
      const bool moved = transport_.progress(*this);
      backoff.pause(moved);
      if (!deadline.tick(moved)) continue;
      if (backoff.is_interrupted()) throw CommunicationError(kInterrupted);
      handshake_.check_for_leavers();
      deadline.check_for({received < bytes ? previous_ : next_});
    }
    return std::chrono::duration<double>(arrival - start).count();
  } catch (const CommunicationError& error) {
    handshake_.leave(error);
    throw;
  }

 private:
  std::optional<Piece> room_for(int, const Header& header, size_t) override {
    return buffers_.take(header.bytes, on_host_);
  }

  Handshake& handshake_;
  Members& members_;
  Transport& transport_;
  const int next_, previous_;
  const MemoryLocation on_host_;
  Buffers buffers_;
  const Piece filler_;
};

struct LinkFigures {
  double rate = 0;   // In bytes a second, of the slowest link, with all of them in use.
  double delay = 0;  // In seconds, of the link on which it is longest.
};

// Of the links round the ring of machines. Every member must call it, while `transport` is idle,
// and gets the same figures.
inline LinkFigures measure_links(Handshake& handshake, Members& members,
                                 const MachineMap& machine_map, Transport& transport,
                                 Duration timeout) {
  std::optional<Probe> probe;
  if (machine_map.machine_of(members.rank())[0] == members.rank()) {
    probe.emplace(handshake, members, machine_map, transport, timeout);
  }
  const auto longest = [&](double own) {
    const std::vector<double> times = handshake.exchange_values(own);
    return *std::max_element(times.begin(), times.end());
  };
  const DelayMeter delay_meter;
  LinkFigures found;
  for (size_t bytes = kSmallestProbe;; bytes *= 4) {
    double own = std::numeric_limits<double>::infinity(), slowest = own;
    for (int turn = 0; turn < kProbesOfASize && slowest >= kLongEnough; ++turn) {
      own = std::min(own, probe ? probe->time(bytes) : 0);
      slowest = longest(own);
    }
    // A delay or a wait for a core weighs less in a longer probe. So a rate that still rises is not
    // yet the link's.
    const double before = std::exchange(found.rate, bytes / slowest);
    const bool is_steady =
        slowest >= kLongEnough && bytes > kProbePiece && found.rate < 1.25 * before;
    if (!is_steady && bytes < kLargestProbe) continue;
    found.delay = longest(probe ? delay_meter.read(bytes / 8) : 0);
    return found;
  }
}

}  // namespace pytorch_mpi
