// Turns calls on tensors into requests.
//
// The two wait modes differ only in a request's triggers. Where the host waits, a request starts
// when the caller's stream has reached an event, and its end settles the work. Where a stream
// waits, all copies are queued at once, and the request only reads and writes their counters.
#pragma once

#include "torch/work.hpp"

namespace pytorch_mpi {

struct CollectiveOptions {
  Duration timeout;
  bool is_blocking;
  bool failure_is_fatal;
  std::vector<std::shared_ptr<Request>> prerequisites;
  uint64_t id = 0;
};

struct TransferOptions {
  int peer;
  int tag;
  Duration timeout;
  bool takes_shorter;
};

void post_for_host(Work& work, CollectiveOptions options);
void post_for_host(Work& work, const TransferOptions& options);

// With PYTORCH_MPI_DEVICE_WAIT=stream, try these first. They return false if the host must wait.
bool post_for_stream(Work& work, const CollectiveOptions& options);
bool post_for_stream(Work& work, const TransferOptions& options);

}  // namespace pytorch_mpi
