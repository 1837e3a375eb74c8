// Pieces to frames and back, in the engine's buffers. Both are on the host.
#pragma once

#include "core/codecs/frames.hpp"
#include "core/executor/buffers.hpp"

namespace pytorch_mpi {

// The payloads that have left, before and after compression.
struct BytesSent {
  size_t plain = 0;
  size_t compressed = 0;

  void add(size_t piece, size_t message) { plain += piece, compressed += message; }
};

class Framing {
 public:
  Framing(Members& members, Buffers& buffers) : members_(members), buffers_(buffers) {}

  // Returns a piece without a buffer if this one should go as it is.
  Piece encode(const Piece& piece, const Coding& coding, bool is_rounded = false);
  bool round(Span piece, const Coding& coding) { return coder_.round(piece, coding); }

  // These three throw for a frame that is damaged. `peer` has sent it.
  size_t piece_bytes_in(int peer, const Message& message) const;
  // The message's own payload, unless that is a frame. Then the piece is decoded into `room` or,
  // without that, into a buffer, which is pinned if there is a `device`.
  Piece piece_in(int peer, const Message& message, const Coding& coding, Span room = {},
                 DeviceMemory* device = nullptr);
  // Starts to put a message's piece into `to`, whether it is a frame or not. Returns where the
  // engine can read that piece after the message is released.
  Arriving unpack(int peer, const Message& message, const Coding& coding, Span to,
                  const MemoryLocation& location);

 private:
  CommunicationError damaged(int peer) const;

  Members& members_;
  Buffers& buffers_;
  codecs::Coder coder_;
};

}  // namespace pytorch_mpi
