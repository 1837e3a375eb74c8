// Access to a device through c10's neutral streams and events, so that no toolkit is needed.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include "base/memory.hpp"

namespace pytorch_mpi {

// Our copies run here, so that they neither wait for nor delay the caller's later kernels.
c10::Stream our_stream(c10::Device device);

// One operation's use of a device.
class Device final : public DeviceMemory {
 public:
  // Call on the caller's thread: it marks the point in the caller's stream to wait for.
  Device(c10::Device device, bool direct);

  bool caller_has_caught_up();
  // Bytes at an address on this device, as a tensor that does not own them.
  at::Tensor view(Span span) const;

  void start_download(std::byte* host, Span from) override;
  void start_upload(Span to, const std::byte* host) override;
  void start_copy(Span to, Span from) override;
  bool is_idle() override;
  std::shared_ptr<std::byte> allocate(size_t bytes) override;
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override;
  int index() const override { return stream_.device_index(); }
  bool is_direct() const override { return direct_; }
  // Also makes our stream current, and waits for what `action` has put on it.
  void with_device(const std::function<void()>& action) override;

 private:
  void start_copy(const at::Tensor& to, const at::Tensor& from);

  c10::Stream stream_;
  c10::Event caller_position_;
  bool direct_;
};

}  // namespace pytorch_mpi
