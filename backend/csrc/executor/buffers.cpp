#include "executor/buffers.hpp"

namespace pytorch_mpi {
namespace {

// The kinds of memory other than a device's, whose kind is its index.
constexpr int kOrdinary = -2;
constexpr int kPinned = -1;

int kind_for(const Residence& residence) {
  if (!residence.device) return kOrdinary;
  return residence.stays_on_device ? residence.device->index() : kPinned;
}

std::shared_ptr<std::byte> allocate(size_t bytes, const Residence& residence) {
  if (!residence.device) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  return residence.stays_on_device ? residence.device->allocate(bytes)
                                   : residence.device->allocate_pinned(bytes);
}

}  // namespace

Piece Buffers::take(size_t bytes, const Residence& residence) {
  const int kind = kind_for(residence);
  std::shared_ptr<Spares>& spares = spares_[kind];
  if (!spares) spares = std::make_shared<Spares>();
  Block block;
  // The latest, which is the likeliest to be in the cache.
  if (!spares->empty()) {
    block = std::move(spares->back());
    spares->pop_back();
  }
  if (block.capacity < bytes) block = {allocate(bytes, residence), bytes};
  std::byte* data = block.memory.get();
  auto give_back = [spares, block = std::move(block)](std::byte*) { spares->push_back(block); };
  return {{data, bytes}, {data, std::move(give_back)}, kind >= 0};
}

Piece Buffers::copy_out(Span from, const Residence& residence) {
  const Piece piece = take(from.size, residence);
  if (!residence.device) {
    std::copy_n(from.data, from.size, piece.bytes.data);
    return piece;
  }
  piece.is_on_device ? residence.device->start_copy(piece.bytes, from)
                     : residence.device->start_download(piece.bytes.data, from);
  finish_copies(residence, piece);
  return piece;
}

void Buffers::copy_in(Span to, const Piece& from, const Residence& residence) {
  if (to.size == 0) return;
  if (!residence.device) {
    std::copy_n(from.bytes.data, to.size, to.data);
  } else if (!from.buffer) {
    // From memory that is not pinned, a device's driver would block.
    const Piece pinned = take(to.size, {residence.device, false, residence.timeout});
    std::copy_n(from.bytes.data, to.size, pinned.bytes.data);
    copy_in(to, pinned, residence);
  } else {
    from.is_on_device ? residence.device->start_copy(to, from.bytes)
                      : residence.device->start_upload(to, from.bytes.data);
    finish_copies(residence, from);
  }
}

void Buffers::copy(Span to, Span from, const Residence& residence) {
  if (from.size == 0 || to == from) return;
  if (!residence.device) return copy_in(to, {from}, residence);
  residence.device->start_copy(to, from);
  finish_copies(residence, {});
}

// It cannot be cancelled, because the device may be using the caller's span.
void Buffers::finish_copies(const Residence& residence, const Piece& in_use) {
  try {
    for (Backoff backoff;;) {
      meanwhile_();
      if (residence.device->is_idle()) return;
      backoff.pause();
      if (backoff.waited() >= residence.timeout)
        throw device_timed_out(residence.timeout, "copy a piece");
    }
  } catch (const std::exception&) {
    new Piece(in_use);  // Never freed or reused, since the copy may yet happen.
    throw;
  }
}

}  // namespace pytorch_mpi
