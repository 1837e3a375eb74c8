#include "transports/shared_queues.hpp"

#include <atomic>

#include "algorithms/algorithms.hpp"

namespace pytorch_mpi {
namespace {

constexpr uint32_t kSlots = 4;
static_assert(kSlots >= algorithms::kMessagesAhead);
static_assert((kSlots & (kSlots - 1)) == 0, "the counters wrap around");
constexpr uint32_t kTradedBuffers = 4;
constexpr uint32_t kNotTraded = ~0u;
// Arm's largest cache line, and the pair of lines that x86 fetches together.
constexpr size_t kLine = 128;

using Counter = std::atomic<uint32_t>;
static_assert(Counter::is_always_lock_free, "a lock would not be shared between processes");

}  // namespace

struct SharedQueues::Slot {
  alignas(kLine) Counter messages_sent;  // Counting this one. It is written last.
  uint32_t traded_buffer;
  Header header;
  alignas(kLargestElement) std::byte tiny[80];
  alignas(kLine) std::byte large[kSlotBytes];

  std::byte* data(size_t bytes) { return bytes <= sizeof tiny ? tiny : large; }
};

struct SharedQueues::Queue {
  Counter messages_released;
  Slot slots[kSlots];
};

size_t SharedQueues::memory_bytes(int size) {
  return size * size * sizeof(Queue) + (size == 2 ? kTradedBuffers * kSlotBytes : 0);
}

SharedQueues::SharedQueues(std::shared_ptr<std::byte> memory, int rank, int size)
    : memory_(std::move(memory)), traded_memory_(memory_.get() + size * size * sizeof(Queue)) {
  Queue* queues = reinterpret_cast<Queue*>(memory_.get());
  for (int peer = 0; peer < size; ++peer) {
    ends_.push_back({&queues[rank * size + peer], &queues[peer * size + rank]});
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
  publish(peer, header, kNotTraded);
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

void SharedQueues::publish(int peer, const Header& header, uint32_t traded_buffer) {
  Ends& ends = ends_[peer];
  Slot& slot = ends.outgoing->slots[ends.sent % kSlots];
  slot.header = header;
  slot.traded_buffer = traded_buffer;
  slot.messages_sent.store(++ends.sent, std::memory_order_release);
}

const Message* SharedQueues::peek(int peer) {
  Ends& ends = ends_[peer];
  Slot& slot = ends.incoming->slots[ends.received % kSlots];
  if (slot.messages_sent.load(std::memory_order_acquire) != ends.received + 1) return nullptr;
  Message& message = ends.oldest;
  message.header = slot.header;
  message.is_traded = slot.traded_buffer != kNotTraded;
  std::byte* data = message.is_traded ? traded_memory_ + slot.traded_buffer * kSlotBytes
                                      : slot.data(message.header.bytes);
  message.payload.bytes = {data, message.header.bytes};
  return &message;
}

void SharedQueues::release(int peer) {
  Ends& ends = ends_[peer];
  if (ends.oldest.is_traded) own_buffers_.push_back(ends.oldest.payload.bytes.data);
  ends.incoming->messages_released.store(++ends.received, std::memory_order_release);
}

}  // namespace pytorch_mpi
