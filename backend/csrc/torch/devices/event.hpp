// c10 switches to an event's device and back, and switching back makes a context on the thread's
// default GPU: https://github.com/pytorch/pytorch/issues/135273. Under a guard it need not switch.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <optional>

#include "torch/devices/cuda_driver.hpp"

namespace pytorch_mpi {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// For a destructor, whose `holder` has events of that device.
template <typename Holder>
void reset_on(c10::Device device, Holder& holder) noexcept {
  try {
    const c10::DeviceGuard on_device(device);
    holder.reset();
  } catch (const c10::Error&) {
    // The device has gone, as in a forked child, and its events with it.
  }
}

// The point that a stream's queued work has come to.
class Event {
 public:
  explicit Event(c10::Stream stream) : device_(stream.device()) {
    const c10::DeviceGuard on_device(device_);
    event_.emplace(device_.type()).record(stream);
  }
  Event(const Event&) = delete;
  ~Event() { reset_on(device_, event_); }

  bool is_reached() const {
    const c10::DeviceGuard on_device(device_);
    const cuda_driver::IgnoringCaptures ignoring_captures;
    return event_->query();
  }
  // What `stream` is given from now on runs after this point.
  void hold_up(c10::Stream stream) const {
    const c10::DeviceGuard on_device(device_);
    event_->block(stream);
  }

 private:
  const c10::Device device_;
  std::optional<c10::Event> event_;
};

}  // namespace pytorch_mpi
