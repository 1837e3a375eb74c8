// PYTORCH_MPI_DEVICE_WAIT=stream: the caller queues all of a collective's work on the GPU, and goes
// on. The group's worker moves the messages, and never calls CUDA (see queued_copies.hpp).
#pragma once

#include "devices/queued_copies.hpp"
#include "group/collective_queue.hpp"

namespace pytorch_mpi {

class StreamQueue {
 public:
  explicit StreamQueue(std::shared_ptr<CollectiveQueue> queue) : queue_(std::move(queue)) {}

  // A call that it does not take waits on the host.
  bool takes(const Collective& call) const;
  c10::intrusive_ptr<Work> submit(Collective&& call, Duration timeout, compat::Intent intent);
  // Makes the current streams wait for all calls so far.
  void synchronize();

 private:
  const std::shared_ptr<CollectiveQueue> queue_;
  std::mutex mutex_;  // The streams and the worker must get the calls in the same order.
  std::unordered_map<c10::Device, std::shared_ptr<Counters>> counters_;
};

}  // namespace pytorch_mpi
