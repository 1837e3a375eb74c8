// A GPU whose two streams are threads, each of which is late by a seed.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>

#include "core/base/device_memory.hpp"
#include "core/base/waiting.hpp"
#include "device.hpp"

namespace pytorch_mpi::tests {

inline void dawdle(std::minstd_rand& random) {
  if (random() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
}

class ThreadedGpu final : public DeviceMemory {
 public:
  explicit ThreadedGpu(unsigned seed) {
    for (Stream& stream : streams_) stream.thread = std::thread([&, seed] { run(stream, seed); });
  }
  ~ThreadedGpu() override {
    for (const Name name : {kMain, kUploads}) queue(name, nullptr);
    for (Stream& stream : streams_) stream.thread.join();
  }

  // Returns an event after it.
  IsDone queue(Name name, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (std::this_thread::get_id() != owner_) ++calls_by_other_threads;
    Stream& stream = streams_[name];
    stream.tasks.push_back(std::move(task));
    has_task_.notify_all();
    return [&stream, number = ++stream.queued] { return stream.finished >= number; };
  }
  IsDone record(Name name) override {
    return queue(name, [] {});
  }

  void queue_download(std::byte* host, Span from) override {
    copy(kMain, host, from.data, from.size, LateDevice::kMask);
  }
  void queue_upload(Span to, const std::byte* host) override {
    copy(kUploads, to.data, host, to.size, LateDevice::kMask);
  }
  void queue_copy(Span to, Span from) override { copy(kMain, to.data, from.data, from.size, {}); }
  void queue_wait(Name name, Counter& counter, uint32_t value) override {
    queue(name, [&counter, value] { wait_until([&] { return has_reached(counter, value); }); });
  }
  void queue_write(Name name, Counter& counter, uint32_t value) override {
    queue(name, [&counter, value] { counter = value; });
  }
  void put_behind(Name name, Name other) override {
    queue(name, [event = record(other)] { wait_until(event); });
  }

  std::shared_ptr<std::byte> window(size_t bytes) override {
    if (bytes > kBytesOfWindow) throw std::length_error("the window is too small");
    return window_;
  }
  std::shared_ptr<std::byte> allocate(size_t bytes) override { return allocate_pinned(bytes); }
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override {
    constexpr std::align_val_t kLine{64};
    return {new (kLine) std::byte[bytes], [](std::byte* data) { operator delete[](data, kLine); }};
  }
  int index() const override { return 0; }
  bool is_direct() const override { return false; }
  void with_device(const std::function<void()>& action) override { action(); }

  std::atomic<int> calls_by_other_threads{0};

 private:
  struct Stream {
    std::deque<std::function<void()>> tasks;
    size_t queued = 0;
    std::atomic<size_t> finished{0};
    std::thread thread;
  };

  void copy(Name name, std::byte* to, const std::byte* from, size_t bytes, std::byte mask) {
    queue(name, [=] {
      for (size_t i = 0; i < bytes; ++i) to[i] = from[i] ^ mask;
    });
  }

  void run(Stream& stream, unsigned seed) {
    for (std::minstd_rand random(seed);; ++stream.finished) {
      std::unique_lock lock(mutex_);
      has_task_.wait(lock, [&] { return !stream.tasks.empty(); });
      const std::function<void()> task = std::move(stream.tasks.front());
      stream.tasks.pop_front();
      lock.unlock();
      if (!task) return;
      dawdle(random);
      task();
    }
  }

  const std::thread::id owner_ = std::this_thread::get_id();
  static constexpr size_t kBytesOfWindow = 64 << 10;
  const std::shared_ptr<std::byte> window_ = allocate_pinned(kBytesOfWindow);
  std::mutex mutex_;
  std::condition_variable has_task_;
  Stream streams_[2];
};

}  // namespace pytorch_mpi::tests
