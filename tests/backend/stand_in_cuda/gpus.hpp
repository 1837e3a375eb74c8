// Two GPUs that copy, and compute nothing. CUDA's runtime and driver are both put on top of this.
#pragma once

#include <cstring>
#include <random>

#include "memory.hpp"
#include "scheduler.hpp"

namespace stand_in {

class Gpus {
 public:
  Memory memory;
  Scheduler scheduler;
  std::atomic<unsigned> contexts{0};  // A bit for each device.
  std::atomic<long> copies{0};
  std::atomic<long> unfinished_copies{0};
  std::atomic<long> pinned_allocations{0};

  static inline thread_local int device = 0;
  static inline thread_local bool has_context = false;

  // Every call that needs a context begins here, and so makes one on the thread's device.
  void enter() {
    contexts |= 1u << device;
    has_context = true;
    const std::lock_guard lock(driver_lock_);
  }

  // The null stream, and the legacy and per-thread handles, are the device's default stream.
  Stream& stream(void* handle) {
    enter();
    return reinterpret_cast<uintptr_t>(handle) <= 2 ? default_streams_[device]
                                                    : *static_cast<Stream*>(handle);
  }

  void queue(void* handle, Task task) {
    scheduler.add(stream(handle), std::move(task));
    if_strict([&] { scheduler.wait_until_at_most(kLongestQueue); });
  }

  // Returns false for a range that runs out of its allocation.
  bool copy(void* to, const void* from, size_t bytes, void* handle) {
    const auto target = memory.find(to), source = memory.find(from);
    const auto fits = [&](const std::optional<Allocation>& within, const void* start) {
      return !within ||
             static_cast<const std::byte*>(start) + bytes <= within->start + within->bytes;
    };
    if (!fits(target, to) || !fits(source, from)) return false;
    const bool is_up = !source || source->device == kPinned;
    const bool is_down = !target || target->device == kPinned;
    ++copies;
    unfinished_copies += !stream(handle).is_capturing;
    const auto move = [=, this] {
      std::memmove(memory.opened(to), memory.opened(from), bytes);
      --unfinished_copies;
    };
    queue(handle, {move, time_to_copy(is_up || is_down ? bytes : 0),
                   is_up || is_down ? &copy_engines_[device][is_up] : nullptr});
    if (!target || !source) {
      const Mark end = end_of(stream(handle));
      if_strict([&] { scheduler.wait_for(end); });
      scheduler.wait_for(end);
    }
    return true;
  }

  // Each copy takes `latency`, up to `jitter` more by the seed, and its bytes at `rate` unless 0.
  void model_copies(double latency, double jitter, double rate, unsigned seed) {
    const std::lock_guard lock(model_lock_);
    latency_ = latency, jitter_ = jitter, rate_ = rate;
    random_.seed(seed);
  }

  // The worst that CUDA's documents allow: streams share one queue of bounded length, and a call
  // that waits for the device keeps all other threads out of CUDA meanwhile.
  void be_strict(bool is_strict) { scheduler.has_one_queue = is_strict; }
  void may_wait_for_device() {
    enter();
    if_strict([&] { scheduler.wait_until_at_most(0); });
  }

 private:
  static constexpr uint64_t kLongestQueue = 1024;

  template <typename Wait>
  void if_strict(Wait wait) {
    if (!scheduler.has_one_queue) return;
    const std::lock_guard lock(driver_lock_);
    wait();
  }

  Clock::duration time_to_copy(size_t bytes) {
    const std::lock_guard lock(model_lock_);
    const double seconds = latency_ + std::uniform_real_distribution(0.0, jitter_)(random_) +
                           (rate_ > 0 ? bytes / rate_ : 0);
    return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  Stream default_streams_[kDevices];
  Engine copy_engines_[kDevices][2];
  std::mutex driver_lock_;
  std::mutex model_lock_;
  double latency_ = 0, jitter_ = 0, rate_ = 0;
  std::minstd_rand random_;
};

// Never destroyed, since libraries call CUDA while the process exits.
inline Gpus& gpus() {
  static Gpus& instance = *new Gpus;
  return instance;
}

}  // namespace stand_in
