#include "torch/devices/device.hpp"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include "core/executor/copy_plan.hpp"
#include "core/executor/deadline.hpp"

namespace pytorch_mpi {
namespace {

// All that a group needs if it only adds up losses and metrics.
constexpr size_t kSmallWindowBytes = 1 << 20;

c10::Stream new_stream(c10::Device device) {
  const c10::DeviceGuard on_device(device);
  const c10::impl::VirtualGuardImpl api(device.type());
  return api.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

at::Tensor host_view(const std::byte* data, size_t bytes) {
  return at::from_blob(const_cast<std::byte*>(data), {static_cast<int64_t>(bytes)}, at::kByte);
}

std::shared_ptr<std::byte> allocate_bytes(size_t bytes, const at::TensorOptions& options) {
  const cuda_driver::IgnoringCaptures ignoring_captures;
  const auto block = std::make_shared<at::Tensor>(
      at::empty({static_cast<int64_t>(bytes)}, options.dtype(at::kByte)));
  return {block, static_cast<std::byte*>(block->data_ptr())};
}

}  // namespace

c10::Stream idle_stream(c10::Device device) {
  static Workspaces& unused = *new Workspaces;
  return unused.on(device)->main;
}

void copy_on(c10::Stream stream, const at::Tensor& to, const at::Tensor& from) {
  const c10::StreamGuard on_stream(stream);
  // As with other backends, parameters and inference tensors can be written in place.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  to.copy_(from, /*non_blocking=*/true);
}

void keep_memory_for(c10::Stream stream, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage()) keep_memory_for(stream, tensor.storage());
  }
}

void keep_memory_for(c10::Stream stream, const c10::Storage& storage) {
  const c10::DeviceGuard on_device(stream.device());
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(storage.data_ptr(), stream);
}

Workspace::Workspace(c10::Device device) : main(new_stream(device)), uploads(new_stream(device)) {}

std::shared_ptr<std::byte> Workspace::allocate_pinned(size_t bytes) const {
  const c10::DeviceGuard on_device(main.device());
  return allocate_bytes(bytes, at::TensorOptions().pinned_memory(true));
}

// In few steps, since pinning memory can make the host wait for the whole device.
std::shared_ptr<std::byte> Workspace::window(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > window_bytes_) {
    size_t size = bytes <= kSmallWindowBytes ? kSmallWindowBytes : kWindowBytes;
    while (size < bytes) size *= 2;
    windows_.push_back(allocate_pinned(size));
    window_bytes_ = size;
  }
  return windows_.empty() ? nullptr : windows_.back();
}

std::shared_ptr<Workspace> Workspaces::on(c10::Device device) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Workspace>& workspace = workspaces_[device];
  if (!workspace) workspace = std::make_shared<Workspace>(device);
  return workspace;
}

Device::Device(std::shared_ptr<Workspace> workspace, bool direct, Clock::duration timeout)
    : workspace_(std::move(workspace)),
      caller_position_(current_stream(workspace_->main.device())),
      direct_(direct),
      timeout_(timeout) {}

void Device::queue_behind_caller() {
  caller_position_.hold_up(workspace_->main);
  only_queues_ = true;
}

// After an error of the device, nobody can tell.
bool Device::is_idle() const try {
  const c10::DeviceGuard on_device(workspace_->main.device());
  const cuda_driver::IgnoringCaptures ignoring_captures;
  return workspace_->main.query() && workspace_->uploads.query();
} catch (const c10::Error&) {
  return false;
}

at::Tensor Device::view(Span span) const {
  const c10::Device device = workspace_->main.device();
  return at::for_blob(span.data, {static_cast<int64_t>(span.size)})
      .options(at::TensorOptions(device).dtype(at::kByte))
      .target_device(device)
      .make_tensor();
}

void Device::queue_download(std::byte* host, Span from) {
  copy_on(workspace_->main, host_view(host, from.size), view(from));
}

void Device::queue_upload(Span to, const std::byte* host) {
  copy_on(workspace_->uploads, view(to), host_view(host, to.size));
}

void Device::queue_copy(Span to, Span from) {
  copy_on(workspace_->main, view(to), view(from));
}

IsDone Device::record(Name name) {
  return [event = std::make_shared<Event>(stream(name))] { return event->is_reached(); };
}

// The allocator may hand out memory that our stream still uses, and MPI knows no streams.
std::shared_ptr<std::byte> Device::allocate(size_t bytes) {
  std::shared_ptr<std::byte> memory;
  with_device([&] { memory = allocate_bytes(bytes, workspace_->main.device()); });
  return memory;
}

void Device::with_device(const std::function<void()>& action) {
  const c10::Stream stream = workspace_->main;
  const c10::StreamGuard on_our_stream(stream);
  const cuda_driver::IgnoringCaptures ignoring_captures;
  // CUDA gives a new thread its context at the first real call, and MPI needs that context.
  if (direct_) stream.query();
  action();
  if (!only_queues_) await_device([&] { return stream.query(); }, timeout_, "copy a tensor");
}

}  // namespace pytorch_mpi
