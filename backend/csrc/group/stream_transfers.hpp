// Sends and receives under PYTORCH_MPI_DEVICE_WAIT=stream.
//
// They match in any order, so their copies cannot take turns in a window as those of collectives
// do. Instead the whole tensor gets a *mirror* in pinned memory, and that is sent or received. A
// receive's upload is queued only when the program waits: any sooner, it could hold up the very
// send that its peer is waiting for.
#pragma once

#include <deque>

#include "group/transfer_queue.hpp"

namespace pytorch_mpi {

class StreamTransfers : public std::enable_shared_from_this<StreamTransfers> {
 public:
  explicit StreamTransfers(std::shared_ptr<TransferQueue> queue) : queue_(std::move(queue)) {}
  ~StreamTransfers();

  // Null if the host has to wait for this one, which then goes to the TransferQueue itself.
  c10::intrusive_ptr<Work> post(OperationKind kind, const at::Tensor& tensor, int peer, int tag,
                                Duration timeout, bool takes_shorter);

 private:
  struct Mirror;
  class Handle;

  std::shared_ptr<Mirror> make_mirror(const at::Tensor& tensor);
  void finish_those_waited_for();
  void await_in_background(c10::intrusive_ptr<Work> transfer);
  void await_each();

  const std::shared_ptr<TransferQueue> queue_;
  // Held around calls of CUDA, so the thread that awaits must never need it.
  std::mutex mirrors_mutex_;
  Workspaces workspaces_;
  std::vector<std::shared_ptr<Mirror>> mirrors_;
  std::shared_ptr<std::byte> memory_;

  std::mutex awaited_mutex_;
  // While it is not empty, a thread waits for each in turn, as the caller would have, and so
  // keeps their time-outs.
  std::deque<std::pair<c10::intrusive_ptr<Work>, Gate::Pass>> awaited_;
};

}  // namespace pytorch_mpi
