#include "torch/devices/stash.hpp"

#include "mpi/runtime.hpp"

namespace pytorch_mpi {

Stash::Stash(c10::Stream stream, at::TensorList inputs, at::TensorList outputs)
    : stream_(stream), callers_stream_(current_stream(stream.device())) {
  for (const at::TensorList tensors : {inputs, outputs}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.has_storage()) storages_.push_back(tensor.storage());
    }
  }
}

// The handle was dropped, so only the allocator is left to find out when the call has ended.
Stash::~Stash() {
  if (session.is_forked_child) return;
  try {
    for (const c10::Storage& storage : storages_) keep_memory_for(stream_, storage);
  } catch (const c10::Error&) {
    // The device has failed, and uses no memory any more.
  }
}

void Stash::note_wait() {
  if (current_stream(stream_.device()) == callers_stream_) release();
}

void Stash::release() {
  std::unique_lock lock(mutex_);
  const std::vector<c10::Storage> dropped = std::exchange(storages_, {});
  lock.unlock();  // Dropping a storage can take the GIL.
}

}  // namespace pytorch_mpi
