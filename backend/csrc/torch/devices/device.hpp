// Access to a device through c10's neutral streams and events, so that no toolkit is needed.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

#include "core/base/device_memory.hpp"
#include "core/base/waiting.hpp"
#include "torch/devices/cuda_driver.hpp"
#include "torch/devices/event.hpp"

namespace pytorch_mpi {

// For a future whose value is there already. It is given no work, unless PyTorch's pool runs out.
c10::Stream idle_stream(c10::Device device);
void copy_on(c10::Stream stream, const at::Tensor& to, const at::Tensor& from);
// Once the tensors are freed, their memory is not reused until `stream` has caught up.
void keep_memory_for(c10::Stream stream, at::TensorList tensors);
void keep_memory_for(c10::Stream stream, const c10::Storage& storage);

// What a group's collectives, or its transfers, keep on one device. With streams of their own,
// copies neither wait for nor delay the caller's later kernels, or those of other groups. PyTorch's
// pool has 32 streams, so the 17th workspace on a device shares those of the first.
class Workspace {
 public:
  explicit Workspace(c10::Device device);

  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) const;
  // It lasts as long as this does, even once a later call has needed a larger one.
  std::shared_ptr<std::byte> window(size_t bytes);

  const c10::Stream main;  // For all but uploads.
  const c10::Stream uploads;

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<std::byte>> windows_;
  size_t window_bytes_ = 0;
};

// One operation's use of a device.
class Device final : public DeviceMemory {
 public:
  // Call on the caller's thread: it marks the point in the caller's stream to wait for.
  Device(std::shared_ptr<Workspace> workspace, bool direct, Clock::duration timeout);

  bool caller_has_caught_up() const { return caller_position_.is_reached(); }
  // The other way to wait for the caller. From then on, with_device() only queues its work.
  void queue_behind_caller();
  // Whether its streams have done all that they were given.
  bool is_idle() const;
  // Bytes at an address on this device, as a tensor that does not own them.
  at::Tensor view(Span span) const;

  void queue_download(std::byte* host, Span from) override;
  void queue_upload(Span to, const std::byte* host) override;
  void queue_copy(Span to, Span from) override;
  void queue_wait(Name name, Counter& counter, uint32_t value) override {
    cuda_driver::queue_wait(stream(name), counter, value);
  }
  void queue_write(Name name, Counter& counter, uint32_t value) override {
    cuda_driver::queue_write(stream(name), counter, value);
  }
  void put_behind(Name name, Name other) override { Event(stream(other)).hold_up(stream(name)); }

  IsDone record(Name name) override;
  std::shared_ptr<std::byte> window(size_t bytes) override { return workspace_->window(bytes); }
  std::shared_ptr<std::byte> allocate(size_t bytes) override;
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override {
    return workspace_->allocate_pinned(bytes);
  }
  int index() const override { return workspace_->main.device_index(); }
  bool is_direct() const override { return direct_; }
  // Also makes the main stream current, and waits for what `action` has put on it.
  void with_device(const std::function<void()>& action) override;

 private:
  c10::Stream stream(Name name) const {
    return name == kMain ? workspace_->main : workspace_->uploads;
  }

  const std::shared_ptr<Workspace> workspace_;
  const Event caller_position_;
  const bool direct_;
  const Clock::duration timeout_;
  bool only_queues_ = false;
};

class Workspaces {
 public:
  std::shared_ptr<Workspace> on(c10::Device device);
  // Null for the CPU.
  std::shared_ptr<Device> open(c10::Device device, bool direct, Duration timeout) {
    return device.is_cpu() ? nullptr
                           : std::make_shared<Device>(on(device), direct, bounded(timeout));
  }

 private:
  std::mutex mutex_;
  std::unordered_map<c10::Device, std::shared_ptr<Workspace>> workspaces_;
};

}  // namespace pytorch_mpi
