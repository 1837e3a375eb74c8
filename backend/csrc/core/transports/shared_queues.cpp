#include "core/transports/shared_queues.hpp"

#include <atomic>
#include <system_error>
#include <utility>

#include "core/algorithms/algorithms.hpp"
#include "core/base/waiting.hpp"
#include "core/transports/other_process.hpp"

namespace pytorch_mpi {
namespace {

constexpr uint32_t kSlots = 4;
static_assert(kSlots > algorithms::kLeastPiecesInFlight);
static_assert((kSlots & (kSlots - 1)) == 0, "the counters wrap around");
constexpr uint32_t kTradedBuffers = 4;
// Where a payload is stored, other than the number of a traded buffer.
constexpr uint32_t kInSlot = ~0u;
constexpr uint32_t kLent = ~1u;
// A read takes microseconds. The call of a peer that was stopped in one fails.
constexpr Duration kLongestRead{100};
// Arm's largest cache line, and the pair of lines that x86 fetches together.
constexpr size_t kLine = 128;

using Counter = std::atomic<uint32_t>;
static_assert(Counter::is_always_lock_free, "a lock would not be shared between processes");

}  // namespace

struct SharedQueues::Slot {
  alignas(kLine) Counter messages_sent;  // Counting this one. It is written last.
  uint32_t storage;
  Header header;
  alignas(kLargestElement) std::byte tiny[80];
  alignas(kLine) std::byte large[kSlotBytes];

  std::byte* data(size_t bytes) { return bytes <= sizeof tiny ? tiny : large; }
};

struct SharedQueues::Queue {
  Counter messages_released;
  Counter is_being_read;
  // These seldom change, so they have a line of their own.
  alignas(kLine) Counter receiver_can_read;
  Counter loans_have_ended;
  ProcessCard sender;
  Slot slots[kSlots];
};

size_t SharedQueues::memory_bytes(int size) {
  return size * size * sizeof(Queue) + (size == 2 ? kTradedBuffers * kSlotBytes : 0);
}

SharedQueues::SharedQueues(std::shared_ptr<std::byte> memory, int rank, int size,
                           size_t least_lent_bytes)
    : memory_(std::move(memory)),
      traded_memory_(memory_.get() + size * size * sizeof(Queue)),
      least_lent_bytes_(least_lent_bytes) {
  Queue* queues = reinterpret_cast<Queue*>(memory_.get());
  for (int peer = 0; peer < size; ++peer) {
    ends_.push_back({&queues[rank * size + peer], &queues[peer * size + rank]});
    ends_.back().outgoing->sender = ProcessCard::own();
  }
  for (uint32_t index = rank; size == 2 && index < kTradedBuffers; index += 2) {
    own_buffers_.push_back(traded_memory_ + index * kSlotBytes);
  }
}

bool SharedQueues::has_room(int peer) {
  Ends& ends = ends_[peer];
  if (ends.sent - ends.known_released == kSlots) {
    ends.known_released = ends.outgoing->messages_released.load(std::memory_order_acquire);
  }
  return ends.sent - ends.known_released < kSlots;
}

void SharedQueues::send(int peer, const Header& header, const Piece& payload) {
  Slot& slot = ends_[peer].outgoing->slots[ends_[peer].sent % kSlots];
  std::copy_n(payload.bytes.data, header.bytes, slot.data(header.bytes));
  publish(peer, header, kInSlot);
}

void SharedQueues::offer(int peer, const Header& header, const Piece& payload) {
  if (own_buffers_.empty()) return send(peer, header, payload);
  auto buffer = std::find(own_buffers_.begin(), own_buffers_.end(), payload.bytes.data);
  if (buffer == own_buffers_.end()) {
    buffer = own_buffers_.begin();
    std::copy_n(payload.bytes.data, header.bytes, *buffer);
  }
  publish(peer, header, (*buffer - traded_memory_) / kSlotBytes);
  own_buffers_.erase(buffer);
}

bool SharedQueues::lend(int peer, const Header& header, Span bytes) {
  Ends& ends = ends_[peer];
  if (bytes.size < least_lent_bytes_ || !ends.outgoing->receiver_can_read) return false;
  // The kernel reads no memory that a device's driver has mapped, as a pinned tensor's can be.
  std::byte first;
  const bool continues = ends.lending_call == header.call && ends.lent_end == bytes.data;
  if (!continues && !read_from(ends.outgoing->sender.process, bytes.data, {&first, 1}))
    return false;
  std::memcpy(ends.outgoing->slots[ends.sent % kSlots].tiny, &bytes.data, sizeof bytes.data);
  publish(peer, header, kLent);
  ends.lent_until = ends.sent;
  ends.lending_call = header.call;
  ends.lent_end = bytes.data + bytes.size;
  return true;
}

void SharedQueues::take_back() {
  for (const Ends& ends : ends_) ends.outgoing->loans_have_ended = true;
  Backoff backoff;
  for (const Ends& ends : ends_) {
    while (ends.outgoing->is_being_read && backoff.waited() < kLongestRead) backoff.pause();
  }
}

bool SharedQueues::is_flushed(int peer) const {
  const Ends& ends = ends_[peer];
  if (!ends.lent_until) return true;
  const uint32_t released = ends.outgoing->messages_released.load(std::memory_order_acquire);
  if (static_cast<int32_t>(released - *ends.lent_until) >= 0) ends.lent_until.reset();
  return !ends.lent_until;
}

void SharedQueues::publish(int peer, const Header& header, uint32_t storage) {
  Ends& ends = ends_[peer];
  Slot& slot = ends.outgoing->slots[ends.sent % kSlots];
  slot.header = header;
  slot.storage = storage;
  slot.messages_sent.store(++ends.sent, std::memory_order_release);
}

const Message* SharedQueues::peek(int peer) {
  Ends& ends = ends_[peer];
  Slot& slot = ends.incoming->slots[ends.received % kSlots];
  if (slot.messages_sent.load(std::memory_order_acquire) != ends.received + 1) return nullptr;
  Message& message = ends.oldest;
  message.header = slot.header;
  message.is_lent = slot.storage == kLent;
  message.was_taken_back = message.is_lent && ends.incoming->loans_have_ended;
  message.is_traded = slot.storage < kTradedBuffers;
  std::byte* data = message.is_traded ? traded_memory_ + slot.storage * kSlotBytes
                                      : slot.data(message.header.bytes);
  message.payload.bytes = {data, message.header.bytes};
  return &message;
}

bool SharedQueues::fetch(int peer, Span to) {
  Queue& queue = *ends_[peer].incoming;
  const std::byte* address;
  std::memcpy(&address, queue.slots[ends_[peer].received % kSlots].tiny, sizeof address);
  queue.is_being_read = true;
  const bool has_read = !queue.loans_have_ended && read_from(queue.sender.process, address, to);
  queue.is_being_read = false;
  if (queue.loans_have_ended) return false;
  if (has_read) return true;
  throw std::system_error(errno, std::generic_category());
}

void SharedQueues::release(int peer) {
  Ends& ends = ends_[peer];
  if (ends.oldest.header.bytes >= least_lent_bytes_ &&
      !std::exchange(ends.has_tried_reading, true)) {
    ends.incoming->receiver_can_read = ends.incoming->sender.is_readable();
  }
  if (ends.oldest.is_traded) own_buffers_.push_back(ends.oldest.payload.bytes.data);
  ends.incoming->messages_released.store(++ends.received, std::memory_order_release);
}

}  // namespace pytorch_mpi
