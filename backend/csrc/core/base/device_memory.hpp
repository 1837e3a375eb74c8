// Memory that the host must not touch, and the two streams that copy it.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/base/memory.hpp"

namespace pytorch_mpi {

// A number in pinned memory, through which the host and a stream tell each other how far they are.
using Counter = std::atomic<uint32_t>;
// Counters wrap around, and CUDA compares them in the same way.
inline bool has_reached(const Counter& counter, uint32_t value) {
  return static_cast<int32_t>(counter.load(std::memory_order_acquire) - value) >= 0;
}

class DeviceMemory {
 public:
  // A stream runs what it is given in order. The main one takes all copies but uploads.
  enum Name { kMain, kUploads };

  virtual ~DeviceMemory() = default;
  virtual void queue_download(std::byte* host, Span from) = 0;
  virtual void queue_upload(Span to, const std::byte* host) = 0;
  virtual void queue_copy(Span to, Span from) = 0;
  virtual void queue_wait(Name stream, Counter& counter, uint32_t value) = 0;
  virtual void queue_write(Name stream, Counter& counter, uint32_t value) = 0;
  virtual void put_behind(Name stream, Name other) = 0;
  // An event after all that the stream has been given.
  virtual IsDone record(Name stream) = 0;

  IsDone start_download(std::byte* host, Span from) {
    return queue_download(host, from), record(kMain);
  }
  IsDone start_upload(Span to, const std::byte* host) {
    return queue_upload(to, host), record(kUploads);
  }
  IsDone start_copy(Span to, Span from) { return queue_copy(to, from), record(kMain); }

  // Pinned memory that a group's collectives use one after another.
  virtual std::shared_ptr<std::byte> window(size_t bytes) = 0;
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;
  virtual std::shared_ptr<std::byte> allocate_pinned(size_t bytes) = 0;
  virtual int index() const = 0;
  // Whether MPI is given device addresses. It is then called only from inside with_device().
  virtual bool is_direct() const = 0;
  // Makes the device current for `action`.
  virtual void with_device(const std::function<void()>& action) = 0;
};

}  // namespace pytorch_mpi
