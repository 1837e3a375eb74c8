#include "mpi/link_rate.hpp"

#include "executor/buffers.hpp"

namespace pytorch_mpi {
namespace {

// A *probe* grows until it takes long enough to outlast a shaper's burst and the ranks' unequal
// starts. That one is repeated, in case a rank was only kept from its core.
constexpr size_t kSmallestProbe = 32 << 10;
constexpr size_t kLargestProbe = 8 << 20;
constexpr double kLongEnough = 0.008;
constexpr int kLongProbes = 3;
constexpr size_t kProbePiece = 480 << 10;

class Probe final : private Landing {
 public:
  Probe(Meeting& meeting, Members& members, const Layout& layout, Transport& transport,
        Duration timeout)
      : meeting_(meeting),
        members_(members),
        transport_(transport),
        next_(layout.machine_of(members.rank(), 1)[0]),
        previous_(layout.machine_of(members.rank(), -1)[0]),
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
    for (Wait wait(members_, on_host_.timeout);;) {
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
      if (!wait.pause(transport_.progress(*this))) continue;
      meeting_.check_for_leavers();
      wait.check_for({received < bytes ? previous_ : next_});
    }
    return std::chrono::duration<double>(arrival - start).count();
  } catch (const CommunicationError& error) {
    meeting_.leave(error);
    throw;
  }

 private:
  std::optional<Piece> room_for(int, const Header& header) override {
    return buffers_.take(header.bytes, on_host_);
  }

  Meeting& meeting_;
  Members& members_;
  Transport& transport_;
  const int next_, previous_;
  const Residence on_host_;
  Buffers buffers_;
  const Piece filler_;
};

}  // namespace

double measure_link_rate(Meeting& meeting, Members& members, const Layout& layout,
                         Transport& transport, Duration timeout) {
  std::optional<Probe> probe;
  if (layout.machine_of(members.rank())[0] == members.rank()) {
    probe.emplace(meeting, members, layout, transport, timeout);
  }
  double rate = 0;
  size_t bytes = kSmallestProbe;
  for (int long_probes = 0; long_probes < kLongProbes;) {
    const std::vector<double> times = meeting.exchange_values(probe ? probe->time(bytes) : 0.0);
    const double slowest = *std::max_element(times.begin(), times.end());
    if (slowest < kLongEnough && bytes < kLargestProbe) {
      bytes *= 4;
      long_probes = 0;
      rate = 0;
    } else {
      ++long_probes;
      rate = std::max(rate, bytes / slowest);
    }
  }
  return rate;
}

}  // namespace pytorch_mpi
