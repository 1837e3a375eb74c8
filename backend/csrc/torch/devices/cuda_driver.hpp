// The little of CUDA that c10 has no neutral interface for. It is looked up in the GPU driver at
// run time, so that no toolkit is needed.
#pragma once

#include <c10/core/Stream.h>

#include <optional>

#include "core/base/device_memory.hpp"

namespace pytorch_mpi::cuda_driver {

// The GPU that this thread has used last, if any. It neither starts CUDA nor makes a context.
std::optional<c10::Device> device_in_use();
// A CUDA-aware MPI copies any group's device memory on whichever thread polls it. So on the direct
// path a caller shares its context, and our threads adopt that if they have none.
void share_context();
void adopt_context();
// Whether the current stream of this device is being captured into a graph.
bool is_capturing(c10::Device device);

// While one thread captures a graph, CUDA by default refuses every thread's queries and
// allocations, and each refusal ruins the graph. Ours have nothing to do with it.
class IgnoringCaptures {
 public:
  IgnoringCaptures();
  IgnoringCaptures(const IgnoringCaptures&) = delete;
  ~IgnoringCaptures();

 private:
  std::optional<int> mode_before_;
};

// The next two need a driver for CUDA 11.7 or later.
bool has_counters();
void queue_wait(c10::Stream stream, Counter& counter, uint32_t value);
void queue_write(c10::Stream stream, Counter& counter, uint32_t value);

}  // namespace pytorch_mpi::cuda_driver
