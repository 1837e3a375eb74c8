#include "devices/device.hpp"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <mutex>
#include <unordered_map>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

at::Tensor host_view(const std::byte* data, size_t bytes) {
  return at::from_blob(const_cast<std::byte*>(data), {static_cast<int64_t>(bytes)}, at::kByte);
}

std::shared_ptr<std::byte> allocate_bytes(size_t bytes, const at::TensorOptions& options) {
  const auto block = std::make_shared<at::Tensor>(
      at::empty({static_cast<int64_t>(bytes)}, options.dtype(at::kByte)));
  return {block, static_cast<std::byte*>(block->data_ptr())};
}

}  // namespace

// Always the same one, because PyTorch's allocator caches memory for each stream separately.
c10::Stream our_stream(c10::Device device) {
  static auto& mutex = *new std::mutex;
  static auto& streams = *new std::unordered_map<c10::Device, c10::Stream>;
  const std::lock_guard lock(mutex);
  if (const auto found = streams.find(device); found != streams.end()) return found->second;
  const c10::impl::VirtualGuardImpl api(device.type());
  const c10::Stream stream = api.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  return streams.emplace(device, stream).first->second;
}

Device::Device(c10::Device device, bool direct)
    : stream_(our_stream(device)), caller_position_(device.type()), direct_(direct) {
  TORCH_CHECK(!(direct && device.is_cuda()) || runtime::supports_cuda(),
              "PYTORCH_MPI_DEVICE_PATH is \"direct\", but this MPI cannot use CUDA memory here. "
              "Unset the variable to send GPU tensors through host memory.");
  caller_position_.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool Device::caller_has_caught_up() {
  const c10::DeviceGuard on_device(stream_.device());
  return caller_position_.query();
}

at::Tensor Device::view(Span span) const {
  return at::for_blob(span.data, {static_cast<int64_t>(span.size)})
      .options(at::TensorOptions(stream_.device()).dtype(at::kByte))
      .target_device(stream_.device())
      .make_tensor();
}

void Device::start_copy(const at::Tensor& to, const at::Tensor& from) {
  const c10::StreamGuard on_our_stream(stream_);
  to.copy_(from, /*non_blocking=*/true);
}

void Device::start_download(std::byte* host, Span from) {
  start_copy(host_view(host, from.size), view(from));
}

void Device::start_upload(Span to, const std::byte* host) {
  start_copy(view(to), host_view(host, to.size));
}

void Device::start_copy(Span to, Span from) {
  start_copy(view(to), view(from));
}

bool Device::is_idle() {
  return stream_.query();
}

std::shared_ptr<std::byte> Device::allocate(size_t bytes) {
  const c10::StreamGuard on_our_stream(stream_);
  const auto memory = allocate_bytes(bytes, at::TensorOptions(stream_.device()));
  // The allocator may hand out memory that our stream still uses, and MPI knows no streams.
  stream_.synchronize();
  return memory;
}

std::shared_ptr<std::byte> Device::allocate_pinned(size_t bytes) {
  const c10::DeviceGuard on_device(stream_.device());
  return allocate_bytes(bytes, at::TensorOptions().pinned_memory(true));
}

void Device::with_device(const std::function<void()>& action) {
  const c10::StreamGuard on_our_stream(stream_);
  // CUDA gives a new thread its context at the first real call, and MPI needs that context.
  if (direct_) stream_.query();
  action();
  stream_.synchronize();
}

}  // namespace pytorch_mpi
