// The pinned memory of sends and receives that a stream waits for.
//
// They match in any order, so their copies cannot take turns in a window as those of collectives
// do. Instead the whole tensor gets a *mirror*, and that is sent or received. A receive's upload is
// queued only when the program waits: any sooner, it could hold up the very send that its peer is
// waiting for.
#pragma once

#include "torch/devices/cuda_driver.hpp"
#include "torch/devices/staging.hpp"

namespace pytorch_mpi {

struct Mirror {
  struct alignas(256) Flags {
    Counter is_downloaded{0};
    Counter has_ended{0};
    Counter awaits_upload{0};
  };

  bool is_free() const { return flags.has_ended && flags.is_downloaded && !flags.awaits_upload; }
  // A receive downloads too, since a shorter message leaves the rest of the tensor as it was.
  void queue_download(const at::Tensor& tensor, bool is_receive);
  void queue_upload(const at::Tensor& tensor);

  const std::shared_ptr<Workspace> workspace;
  Flags& flags;
  const at::Tensor on_host;  // It owns no memory.
  const size_t start, end;   // Of both, in the pinned memory.
  std::atomic<bool> is_waited_for{false};
};

class Mirrors {
 public:
  ~Mirrors();

  // Null if there is no room.
  std::shared_ptr<Mirror> make(const at::Tensor& tensor);
  // Whether the program has made a stream wait for one whose request has not ended.
  bool hold_up_a_stream();

 private:
  std::mutex mutex_;  // Held around calls of CUDA, so a progress thread must never need it.
  Workspaces workspaces_;
  std::vector<std::shared_ptr<Mirror>> mirrors_;  // By address.
  std::shared_ptr<std::byte> memory_;
};

}  // namespace pytorch_mpi
