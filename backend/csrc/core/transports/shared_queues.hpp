// The transport of a group that is all on one machine.
//
// A *queue* is a ring of *slots* in shared memory, from one rank to another. MPI would have the
// kernel pin and copy every page. Here a piece is copied in once, and can be reduced where it lies.
// A group of two also has *traded buffers*, which belong to whoever received them last.
// A large piece that is only moved is *lent*: its slot holds its address, which saves one copy.
#pragma once

#include <deque>

#include "core/transports/transport.hpp"

namespace pytorch_mpi {

class SharedQueues final : public Transport {
 public:
  static constexpr size_t kSlotBytes = 128 << 10;
  // Below this, a system call costs more than the copy that it saves.
  static constexpr size_t kLeastLentBytes = 32 << 10;
  // The queues grow with the square of the group's size.
  static constexpr int kMostRanks = 8;

  static size_t memory_bytes(int size);
  // `memory` starts as zeros, on a page boundary.
  SharedQueues(std::shared_ptr<std::byte> memory, int rank, int size,
               size_t least_lent_bytes = kLeastLentBytes);

  bool needs_buffer(size_t) const override { return false; }
  bool has_room(int peer) override;
  void send(int peer, const Header& header, const Piece& payload) override;
  void offer(int peer, const Header& header, const Piece& payload) override;
  bool lend(int peer, const Header& header, Span bytes) override;
  void take_back() override;
  bool is_flushed(int peer) const override;
  const Message* peek(int peer) override;
  bool fetch(int peer, Span to) override;
  void release(int peer) override;
  bool progress(ReceiveBuffers&) override { return false; }

 private:
  struct Slot;
  struct Queue;
  // This rank's private view of the two queues between it and a peer.
  struct Ends {
    Queue* outgoing;
    Queue* incoming;
    uint32_t sent = 0;
    uint32_t known_released = 0;  // Spares reading a cache line that the peer writes.
    uint32_t received = 0;
    Message oldest{};
    bool has_tried_reading = false;
    // Of the latest loan: the messages sent up to it, its call, and where its bytes end.
    mutable std::optional<uint32_t> lent_until{};
    uint32_t lending_call = 0;
    const std::byte* lent_end = nullptr;
  };

  void publish(int peer, const Header& header, uint32_t storage);

  const std::shared_ptr<std::byte> memory_;
  std::byte* const traded_memory_;
  const size_t least_lent_bytes_;
  std::vector<Ends> ends_;
  std::deque<std::byte*> own_buffers_;  // The longest held comes first.
};

}  // namespace pytorch_mpi
