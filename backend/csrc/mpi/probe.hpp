// Times a stream of zeros to the next machine, while another comes from the previous one.
#pragma once

#include "core/base/machine_map.hpp"
#include "core/executor/buffers.hpp"
#include "mpi/handshake.hpp"

namespace pytorch_mpi {

class Probe final : private ReceiveBuffers {
 public:
  Probe(Handshake& handshake, Members& members, const MachineMap& machine_map, Transport& transport,
        Duration timeout, size_t piece_bytes)
      : handshake_(handshake),
        members_(members),
        transport_(transport),
        next_(machine_map.machine_of(members.rank(), 1)[0]),
        previous_(machine_map.machine_of(members.rank(), -1)[0]),
        on_host_{nullptr, false, bounded(timeout)},
        buffers_([] {}),
        filler_(buffers_.take(piece_bytes, on_host_)) {
    std::fill_n(filler_.bytes.data, filler_.bytes.size, std::byte{0});
  }

  // Returns the seconds until both have arrived. It does not nap for the first `spin` of those.
  double time(size_t bytes, Duration spin = {}) try {
    const auto start = Clock::now();
    size_t sent = 0, received = 0;
    Deadline deadline(members_, on_host_.timeout);
    for (Backoff backoff;;) {
      while (sent < bytes && transport_.has_room(next_)) {
        const size_t piece = std::min(bytes - sent, filler_.bytes.size);
        transport_.send(next_, {0, static_cast<uint32_t>(piece), false, {}}, filler_);
        sent += piece;
      }
      // What follows belongs to the next probe.
      for (const Message* message; received < bytes && (message = transport_.peek(previous_));) {
        received += message->header.bytes;
        transport_.release(previous_);
      }
      if (received == bytes && sent == bytes && transport_.is_flushed(next_)) break;
      const bool moved = transport_.progress(*this);
      // A thread that yields to a busy one loses the core for milliseconds. One that naps does not.
      backoff.pause(moved || backoff.waited() < spin, std::chrono::microseconds(20));
      if (!deadline.tick(moved)) continue;
      if (backoff.is_interrupted()) throw CommunicationError(kInterrupted);
      handshake_.check_for_leavers();
      deadline.check_for({received < bytes ? previous_ : next_});
    }
    return std::chrono::duration<double>(Clock::now() - start).count();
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

}  // namespace pytorch_mpi
