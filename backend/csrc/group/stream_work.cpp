#include "group/stream_work.hpp"

#include "devices/cuda_driver.hpp"
#include "group/interrupts.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

std::atomic<bool> has_failed_behind_callers_back{false};

}  // namespace

Gate& host_waiting_gate() {
  static Gate& gate = *new Gate;
  return gate;
}

Gate& freeing_gate() {
  static Gate& gate = *new Gate;
  return gate;
}

bool may_queue_on(c10::Device device) {
  if (!device.is_cuda()) return false;
  TORCH_CHECK(cuda_driver::has_counters(),
              "PYTORCH_MPI_DEVICE_WAIT is \"stream\", which needs NVIDIA's driver for CUDA 11.7 or "
              "later. Unset the variable.");
  if (!host_waiting_gate().is_empty()) return false;
  // It takes microseconds, unless this very thread has the GIL.
  constexpr std::chrono::milliseconds kPatience{50};
  for (Backoff backoff; !freeing_gate().is_empty(); backoff.pause()) {
    if (backoff.waited() >= kPatience) return false;
  }
  return true;
}

void fail_behind_callers_back(const std::exception_ptr& error) {
  runtime::forbid_success(message_of(error));
  has_failed_behind_callers_back = true;
}

void throw_if_failed_behind_callers_back() {
  if (!has_failed_behind_callers_back) return;
  if (const auto cause = runtime::why_success_is_forbidden()) {
    C10_THROW_ERROR(DistBackendError,
                    *cause +
                        "\nThat call had already returned, so what the GPU has computed since "
                        "is wrong. Start again from the last checkpoint.");
  }
}

StreamWork::StreamWork(int rank, OperationKind kind, Tensors outputs, c10::Stream stream)
    : Work(rank, kind), outputs_(std::move(outputs)), stream_(stream), end_(stream) {}

// With a limit the host waits too, as it does with NCCL.
bool StreamWork::wait(Duration timeout) {
  for (Backoff backoff; timeout > kNoTimeout && !isCompleted(); backoff.pause()) {
    if (is_interrupted()) interrupts::raise_if_noticed();
    if (backoff.waited() >= bounded(timeout)) throw_unfinished(timeout);
  }
  throw_if_failed_behind_callers_back();
  synchronize();
  return true;
}

void StreamWork::synchronize() {
  end_.hold_up(current_stream(stream_.device()));
  c10d::Work::synchronize();
}

}  // namespace pytorch_mpi
