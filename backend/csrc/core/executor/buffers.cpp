#include "core/executor/buffers.hpp"

namespace pytorch_mpi {
namespace {

// The kinds of memory other than a device's, whose kind is its index.
constexpr int kOrdinary = -2;
constexpr int kPinned = -1;
// Under way at once. A device that is slower than the network then holds the sender back.
constexpr size_t kMostCopies = 8;

int kind_for(const MemoryLocation& location) {
  if (!location.device) return kOrdinary;
  return location.stays_on_device ? location.device->index() : kPinned;
}

std::shared_ptr<std::byte> allocate(size_t bytes, const MemoryLocation& location) {
  if (!location.device) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  return location.stays_on_device ? location.device->allocate(bytes)
                                  : location.device->allocate_pinned(bytes);
}

}  // namespace

// After a failure, copies may yet happen, so their buffers are never freed.
Buffers::~Buffers() {
  if (!in_use_by_devices_.empty()) new auto(std::move(in_use_by_devices_));
}

Piece Buffers::take(size_t bytes, const MemoryLocation& location) {
  const int kind = kind_for(location);
  std::shared_ptr<Spares>& spares = spares_[kind];
  if (!spares) spares = std::make_shared<Spares>();
  Block block;
  // The latest, which is the likeliest to be in the cache.
  if (!spares->empty()) {
    block = std::move(spares->back());
    spares->pop_back();
  }
  if (block.capacity < bytes) block = {allocate(bytes, location), bytes};
  std::byte* data = block.memory.get();
  auto give_back = [spares, block = std::move(block)](std::byte*) { spares->push_back(block); };
  return {{data, bytes}, {data, std::move(give_back)}, kind >= 0};
}

Piece Buffers::copy_out(Span from, const MemoryLocation& location) {
  Arriving copy = start_copy_out(from, location);
  await(copy.is_done, location.timeout);
  return std::move(copy.piece);
}

void Buffers::copy_in(Span to, const Piece& from, const MemoryLocation& location) {
  await(start_copy_in(to, from, location), location.timeout);
}

void Buffers::copy(Span to, Span from, const MemoryLocation& location) {
  if (from.size == 0 || to == from) return;
  if (!location.device) return copy_in(to, {from}, location);
  await(location.device->start_copy(to, from), location.timeout);
}

Arriving Buffers::start_copy_out(Span from, const MemoryLocation& location) {
  Piece piece = take(from.size, location);
  if (!location.device) {
    std::copy_n(from.data, from.size, piece.bytes.data);
    return {std::move(piece), {}};
  }
  IsDone is_done = piece.is_on_device ? location.device->start_copy(piece.bytes, from)
                                      : location.device->start_download(piece.bytes.data, from);
  return {piece, hold_until(std::move(is_done), piece, location.timeout)};
}

IsDone Buffers::start_copy_in(Span to, const Piece& from, const MemoryLocation& location) {
  if (to.size == 0) return {};
  if (!location.device) {
    std::copy_n(from.bytes.data, to.size, to.data);
    return {};
  }
  if (!from.buffer) {
    // From memory that is not pinned, a device's driver would block.
    const Piece pinned = take(to.size, {location.device, false, location.timeout});
    std::copy_n(from.bytes.data, to.size, pinned.bytes.data);
    return start_copy_in(to, pinned, location);
  }
  return hold_until(from.is_on_device ? location.device->start_copy(to, from.bytes)
                                      : location.device->start_upload(to, from.bytes.data),
                    from, location.timeout);
}

void Buffers::await(const IsDone& is_done, Clock::duration timeout) {
  if (!is_done) return;
  await_device([&] { return meanwhile_(), is_done(); }, timeout, "copy a piece");
  forget_finished_copies();
}

IsDone Buffers::hold_until(IsDone is_done, const Piece& piece, Clock::duration timeout) {
  in_use_by_devices_.push_back({piece, is_done});
  forget_finished_copies();
  if (in_use_by_devices_.size() > kMostCopies) await(in_use_by_devices_.front().is_done, timeout);
  return is_done;
}

void Buffers::forget_finished_copies() {
  auto& copies = in_use_by_devices_;
  const auto has_finished = [](const Arriving& copy) { return copy.is_done(); };
  copies.erase(std::remove_if(copies.begin(), copies.end(), has_finished), copies.end());
}

}  // namespace pytorch_mpi
