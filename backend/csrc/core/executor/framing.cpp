#include "core/executor/framing.hpp"

namespace pytorch_mpi {

Piece Framing::encode(const Piece& piece, const Coding& coding, bool is_rounded) {
  if (piece.is_on_device) return {};
  const Piece room = buffers_.take(piece.bytes.size, {});
  const std::optional<Span> frame = coder_.encode(piece.bytes, coding, room.bytes, is_rounded);
  return frame ? Piece{*frame, room.buffer} : Piece{};
}

size_t Framing::piece_bytes_in(int peer, const Message& message) const {
  if (!message.header.is_frame) return message.header.bytes;
  const std::optional<size_t> bytes = codecs::piece_bytes_in(message.payload.bytes);
  if (!bytes) throw damaged(peer);
  return *bytes;
}

Piece Framing::piece_in(int peer, const Message& message, const Coding& coding, Span room,
                        DeviceMemory* device) {
  if (!message.header.is_frame) return message.payload;
  const Piece piece =
      room.size ? Piece{room} : buffers_.take(piece_bytes_in(peer, message), {device, false, {}});
  if (!coder_.decode(message.payload.bytes, coding, piece.bytes)) throw damaged(peer);
  return piece;
}

Arriving Framing::unpack(int peer, const Message& message, const Coding& coding, Span to,
                         const MemoryLocation& location) {
  const Piece piece =
      piece_in(peer, message, coding, location.device ? Span{} : to, location.device);
  IsDone is_done = piece.bytes == to ? IsDone() : buffers_.start_copy_in(to, piece, location);
  return {piece.buffer ? piece : Piece{to}, std::move(is_done)};
}

CommunicationError Framing::damaged(int peer) const {
  return CommunicationError("compressed data from " + name_ranks({members_.world_rank(peer)}) +
                            " is damaged. Check the two hosts' memory, cables and network cards.");
}

}  // namespace pytorch_mpi
