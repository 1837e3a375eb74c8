// Copies that are all queued on a GPU's streams at once, and held back by a counter.
//
// The thread that moves the messages then only reads and writes counters. If it called CUDA while a
// stream waits for it, that call could be stuck behind the stream, or behind a thread that waits
// for the stream: in a hardware queue that streams share, in a full launch queue, or at a lock
// that lazy module loading, cudaFree or cudaHostAlloc holds.
#pragma once

#include "core/base/device_memory.hpp"
#include "core/executor/copies.hpp"

namespace pytorch_mpi {

// For an upload that cannot be called off. These bits are NaN in the usual floating-point types.
inline void spoil(Span source) {
  std::fill_n(source.data, source.size, std::byte{0xff});
}

// They go on counting from one call to the next.
struct Counters {
  struct Values {
    uint32_t uses = 0;
    uint32_t downloads = 0;
    uint32_t uploads = 0;
  };
  // Each on a cache line of its own.
  struct Pinned {
    alignas(64) Counter uses{0};
    alignas(64) Counter downloads{0};
    alignas(64) Counter uploads{0};
  };

  const std::shared_ptr<std::byte> memory;
  Pinned& pinned = *new (memory.get()) Pinned;
  Values when_all_is_done{};  // Belongs to the thread that queues.
};

// Its plan must not send in place. After a failure the streams go on filling the window, and a peer
// would take those bytes for the message.
class QueuedCopies final : public Copies {
 public:
  QueuedCopies(CopyPlan plan, std::shared_ptr<std::byte> window,
               std::shared_ptr<Counters> counters);

  // Call once another thread has the steps: CUDA may make this wait until they are taken.
  // Afterwards the main stream is behind all the copies.
  void queue(DeviceMemory& device) const;
  // Lets the streams go on, however the call has ended. After a failure they may come to the window
  // and the counters at any time, so never free those.
  void release(bool has_failed);
  bool are_idle() override;

 private:
  void allow(size_t uses) override;
  bool have_finished(size_t downloads, size_t uploads) override;

  const std::shared_ptr<Counters> counters_;
  const Counters::Values start_;
};

}  // namespace pytorch_mpi
