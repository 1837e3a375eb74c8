// The engine's own memory, and the copies between it and the caller's spans.
#pragma once

#include <map>

#include "core/base/device_memory.hpp"
#include "core/executor/deadline.hpp"

namespace pytorch_mpi {

// The spans of one call or transfer: where they live, and where their pieces go.
struct MemoryLocation {
  DeviceMemory* device;  // Null for the host.
  bool stays_on_device;  // Otherwise a device's pieces pass through pinned host memory.
  Clock::duration timeout;
};

// A piece that may be read once `is_done`, which is empty if it may be read now.
struct Arriving {
  Piece piece;
  IsDone is_done;
};

// A buffer is reused once nothing holds it, so there are only as many as were ever in use at once.
class Buffers {
 public:
  // `meanwhile` keeps messages moving while a device copies.
  explicit Buffers(std::function<void()> meanwhile) : meanwhile_(std::move(meanwhile)) {}
  ~Buffers();

  Piece take(size_t bytes, const MemoryLocation& location);

  // These have finished with the caller's spans when they return.
  Piece copy_out(Span from, const MemoryLocation& location);
  void copy_in(Span to, const Piece& from, const MemoryLocation& location);
  void copy(Span to, Span from, const MemoryLocation& location);

  // With these, a device uses the caller's spans until await() has returned.
  Arriving start_copy_out(Span from, const MemoryLocation& location);
  IsDone start_copy_in(Span to, const Piece& from, const MemoryLocation& location);
  void await(const IsDone& is_done, Clock::duration timeout);

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    size_t capacity = 0;
  };
  using Spares = std::vector<Block>;

  IsDone hold_until(IsDone is_done, const Piece& piece, Clock::duration timeout);
  void forget_finished_copies();

  const std::function<void()> meanwhile_;
  // By kind of memory. Shared with the buffers, which may outlive this.
  std::map<int, std::shared_ptr<Spares>> spares_;
  std::vector<Arriving> in_use_by_devices_;
};

}  // namespace pytorch_mpi
