// Runs callbacks and drops tensors for the threads that move a group's sends and receives.
//
// Both can take the GIL or call CUDA. A caller may hold either while it waits for a stream, and
// with PYTORCH_MPI_DEVICE_WAIT=stream that stream may be waiting for those threads.
#pragma once

#include "group/work.hpp"
#include "mpi/gate.hpp"
#include "settings.hpp"

namespace pytorch_mpi {

inline thread_local bool is_progress_thread = false;

struct SettledTransfers {
  // Runs their callbacks, and lets go of them.
  void finish();

  std::vector<c10::intrusive_ptr<Work>> handles;
  std::vector<Gate::Pass> while_tensors_are_freed;
};

class CallbackThread {
 public:
  explicit CallbackThread(const Settings& settings);
  // It does not wait for the thread, which may be this one, or need the GIL.
  ~CallbackThread();

  void finish(SettledTransfers transfers);

 private:
  struct Inbox;

  const std::shared_ptr<Inbox> inbox_;
};

}  // namespace pytorch_mpi
