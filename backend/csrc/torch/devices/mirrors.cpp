#include "torch/devices/mirrors.hpp"

#include <ATen/ATen.h>

namespace pytorch_mpi {

void Mirror::queue_download(const at::Tensor& tensor, bool is_receive) {
  flags.awaits_upload = is_receive;
  Event(current_stream(tensor.device())).hold_up(workspace->main);
  copy_on(workspace->main, on_host, tensor);
  keep_memory_for(workspace->main, tensor.storage());
  cuda_driver::queue_write(workspace->main, flags.is_downloaded, 1);
}

// The receive succeeds only after the download, and so after the caller's earlier work.
void Mirror::queue_upload(const at::Tensor& tensor) {
  cuda_driver::queue_wait(workspace->uploads, flags.has_ended, 1);
  copy_on(workspace->uploads, tensor, on_host);
  cuda_driver::queue_write(workspace->uploads, flags.awaits_upload, 0);
  keep_memory_for(workspace->uploads, tensor.storage());
}

// A stream may yet come to a mirror, and nobody would know when it has.
Mirrors::~Mirrors() {
  if (!std::all_of(mirrors_.begin(), mirrors_.end(), std::mem_fn(&Mirror::is_free)))
    new auto(memory_);
}

std::shared_ptr<Mirror> Mirrors::make(const at::Tensor& tensor) {
  constexpr size_t kAllBytes = 16 << 20;
  const std::lock_guard lock(mutex_);
  mirrors_.erase(std::remove_if(mirrors_.begin(), mirrors_.end(), std::mem_fn(&Mirror::is_free)),
                 mirrors_.end());
  const size_t bytes =
      (1 + divide_up(tensor.nbytes(), sizeof(Mirror::Flags))) * sizeof(Mirror::Flags);
  // It takes the first gap that fits.
  size_t start = 0;
  auto next = mirrors_.begin();
  for (; next != mirrors_.end() && (*next)->start < start + bytes; ++next) start = (*next)->end;
  if (start + bytes > kAllBytes) return nullptr;

  const std::shared_ptr<Workspace> workspace = workspaces_.on(tensor.device());
  if (!memory_) memory_ = workspace->allocate_pinned(kAllBytes);
  auto* const flags = new (memory_.get() + start) Mirror::Flags;
  const at::Tensor on_host = at::from_blob(flags + 1, tensor.sizes(), tensor.scalar_type());
  return *mirrors_.emplace(next, new Mirror{workspace, *flags, on_host, start, start + bytes});
}

bool Mirrors::hold_up_a_stream() {
  const std::lock_guard lock(mutex_);
  return std::any_of(mirrors_.begin(), mirrors_.end(), [](const auto& mirror) {
    return mirror->is_waited_for && !mirror->flags.has_ended;
  });
}

}  // namespace pytorch_mpi
