// A device whose copies finish late, and whose bytes look wrong to a host that reads them itself.
#pragma once

#include <list>
#include <random>

#include "core/base/device_memory.hpp"

namespace pytorch_mpi::tests {

class LateDevice final : public DeviceMemory {
 public:
  static constexpr std::byte kMask{0x5a};

  // Finishes the oldest copy of one stream, by the seed. Returns false if there was none.
  bool advance() {
    for (size_t tried = 0, kind = random_(); tried < std::size(queues_); ++tried) {
      Queue& queue = queues_[(kind + tried) % std::size(queues_)];
      if (queue.copies.empty()) continue;
      const auto [to, from, bytes, mask] = queue.copies.front();
      for (size_t i = 0; i < bytes; ++i) to[i] = from[i] ^ mask;
      queue.copies.pop_front();
      ++queue.finished;
      return true;
    }
    return false;
  }

  void queue_download(std::byte* host, Span from) override {
    queues_[kMain].copies.push_back({host, from.data, from.size, kMask});
  }
  void queue_upload(Span to, const std::byte* host) override {
    queues_[kUploads].copies.push_back({to.data, host, to.size, kMask});
  }
  void queue_copy(Span to, Span from) override {
    queues_[kMain].copies.push_back({to.data, from.data, from.size, std::byte{0}});
  }
  IsDone record(Name stream) override {
    return [this, &queue = queues_[stream],
            number = queues_[stream].finished + queues_[stream].copies.size()] {
      if (random_() % 2) advance();
      return queue.finished >= number;
    };
  }
  // Streams that wait need threads, which ThreadedGpu has.
  void queue_wait(Name, Counter&, uint32_t) override { std::abort(); }
  void queue_write(Name, Counter&, uint32_t) override { std::abort(); }
  void put_behind(Name, Name) override { std::abort(); }
  // A new one of the very size, which AddressSanitizer guards.
  std::shared_ptr<std::byte> window(size_t bytes) override {
    const std::shared_ptr<std::byte> memory = allocate_pinned(bytes);
    latest_window = {memory.get(), bytes};
    return memory;
  }
  std::shared_ptr<std::byte> allocate(size_t bytes) override { return allocate_pinned(bytes); }
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override {
    return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  }
  int index() const override { return 0; }
  bool is_direct() const override { return false; }
  void with_device(const std::function<void()>& action) override { action(); }

  Span latest_window;

 private:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
    std::byte mask;
  };
  struct Queue {
    std::list<Copy> copies;
    size_t finished = 0;
  };

  Queue queues_[2];
  std::minstd_rand random_;
};

}  // namespace pytorch_mpi::tests
