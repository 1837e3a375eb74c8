// Two GPUs that copy and run kernels. CUDA's runtime and driver are both put on top of this, and
// they number the errors that are used here alike.
#pragma once

#include <cstring>
#include <random>
#include <set>

#include "captures.hpp"
#include "memory.hpp"

namespace stand_in {

inline Clock::duration in_ticks(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

class Gpus {
 public:
  Memory memory;
  Scheduler scheduler;
  Captures captures;
  std::atomic<unsigned> contexts{0};  // A bit for each device.
  std::atomic<long> copies{0};
  std::atomic<long> unfinished_copies{0};
  std::atomic<long> pinned_allocations{0};
  std::atomic<long> pointer_queries{0};
  // In seconds. Unless it is 0, a stream that waits longer for a counter faults the GPU.
  std::atomic<double> watchdog{0};

  static inline thread_local int device = 0;
  static inline thread_local bool has_context = false;

  // Every call that needs a context begins here, and so makes one on the thread's device.
  void enter() {
    contexts |= 1u << device;
    has_context = true;
    const std::lock_guard lock(driver_lock_);
  }

  // The error sticks: nothing more runs, and every later call returns it.
  void fault(cudaError_t error) {
    cudaError_t none = cudaSuccess;
    fault_.compare_exchange_strong(none, error);
    scheduler.is_halted = true;
  }
  template <typename Call>
  cudaError_t unless_faulted(Call call) {
    enter();
    const cudaError_t error = fault_ ? cudaSuccess : call();
    return fault_ ? fault_.load() : error;
  }
  cudaError_t sticky_error() const { return fault_; }

  // The null stream, and the legacy and per-thread handles, are the device's default stream.
  Stream& stream(void* handle) {
    enter();
    return reinterpret_cast<uintptr_t>(handle) <= 2 ? default_streams_[device]
                                                    : *static_cast<Stream*>(handle);
  }

  cudaError_t queue(void* handle, Task task) {
    return unless_faulted([&] {
      if (const Capture* capture = stream(handle).capture)
        return capture->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
      scheduler.add(stream(handle), std::move(task));
      if_strict([&] { scheduler.wait_until_at_most(kLongestQueue); });
      return cudaSuccess;
    });
  }

  // `kernel` is any address that stands for its code, which CUDA loads at its first launch.
  cudaError_t launch(const void* kernel, void* handle, Task task) {
    std::unique_lock lock(model_lock_);
    const bool is_first = loaded_.insert(kernel).second;
    task.takes += in_ticks(up_to(kernel_jitter_));
    lock.unlock();
    if (is_first) may_wait_for_device();
    return queue(handle, std::move(task));
  }

  cudaError_t copy(void* to, const void* from, size_t bytes, void* handle) {
    if (!memory.is_one_range(to, bytes) || !memory.is_one_range(from, bytes))
      return cudaErrorInvalidValue;
    const auto target = memory.find(to), source = memory.find(from);
    const bool is_up = !source || source->device == kPinned;
    const bool is_down = !target || target->device == kPinned;
    ++copies;
    unfinished_copies += !stream(handle).capture;
    const auto move = [=, this] {
      std::memmove(memory.opened(to), memory.opened(from), bytes);
      --unfinished_copies;
    };
    const cudaError_t error =
        queue(handle, {move, time_to_copy(is_up || is_down ? bytes : 0),
                       is_up || is_down ? &copy_engines_[device][is_up] : nullptr});
    if (error || (target && source)) return error;
    const Mark end = end_of(stream(handle));
    if_strict([&] { scheduler.wait_for(end); });
    scheduler.wait_for(end);
    return fault_;
  }

  cudaError_t query(Mark mark) {
    return unless_faulted([&] {
      if (mark.capture) return Captures::ruin(*mark.capture, cudaErrorCapturedEvent);
      if (const cudaError_t refusal = captures.check_unsafe_call()) return refusal;
      return mark.is_passed() ? cudaSuccess : cudaErrorNotReady;
    });
  }
  cudaError_t wait_for(Mark mark) {
    if (const cudaError_t state = query(mark); state != cudaErrorNotReady) return state;
    scheduler.wait_for(mark);
    return fault_;
  }

  // Each copy takes `latency`, up to `jitter` more by the seed, and its bytes at `rate` unless 0.
  void model_copies(double latency, double jitter, double rate, unsigned seed) {
    const std::lock_guard lock(model_lock_);
    latency_ = latency, jitter_ = jitter, rate_ = rate;
    random_.seed(seed);
  }
  void model_kernels(double jitter) {
    const std::lock_guard lock(model_lock_);
    kernel_jitter_ = jitter;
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

  double up_to(double most) { return std::uniform_real_distribution(0.0, most)(random_); }

  Clock::duration time_to_copy(size_t bytes) {
    const std::lock_guard lock(model_lock_);
    return in_ticks(latency_ + up_to(jitter_) + (rate_ > 0 ? bytes / rate_ : 0));
  }

  std::atomic<cudaError_t> fault_{cudaSuccess};
  Stream default_streams_[kDevices];
  Engine copy_engines_[kDevices][2];
  std::mutex driver_lock_;
  std::mutex model_lock_;
  double latency_ = 0, jitter_ = 0, rate_ = 0, kernel_jitter_ = 0;
  std::minstd_rand random_;
  std::set<const void*> loaded_;
};

// Never destroyed, since libraries call CUDA while the process exits.
inline Gpus& gpus() {
  static Gpus& instance = *new Gpus;
  return instance;
}

}  // namespace stand_in
