// Keeps the memory of a call that a stream waits for from being reused too soon.
//
// recordStream would do so until the GPU has ended the call, while the host runs ahead and
// allocates more: https://github.com/pytorch/pytorch/issues/111431. But once the caller's stream
// has been told to wait for the call, whatever it does with that memory comes afterwards anyway.
#pragma once

#include "torch/devices/device.hpp"

namespace pytorch_mpi {

class Stash {
 public:
  // Call on the caller's thread. The call's copies end on `stream`.
  Stash(c10::Stream stream, at::TensorList inputs, at::TensorList outputs);
  ~Stash();

  // The current stream has been told to wait for the call.
  void note_wait();
  // The call has ended on the GPU.
  void release();

 private:
  const c10::Stream stream_;
  const c10::Stream callers_stream_;
  std::mutex mutex_;
  std::vector<c10::Storage> storages_;
};

}  // namespace pytorch_mpi
