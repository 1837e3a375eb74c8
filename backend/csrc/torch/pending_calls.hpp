// The calls that a program may rely on without waiting for their handles.
//
// NCCL's calls are kernels. So synchronising the device finishes them, as does destroying their
// group, and a group's collectives run behind its batches of sends and receives. If one fails, its
// watchdog ends the process. Our threads' work is unknown to the device, so it is listed here.
#pragma once

#include "torch/work.hpp"

namespace pytorch_mpi::pending_calls {

// These keep no handle alive.
void add(const c10::intrusive_ptr<Work>& work, c10::Device device);
// Returns false if it is not listed.
bool mark_as_part_of_batch(const Work& work);
// For a work that is about to be destroyed. A failure of which nobody has heard stays listed.
void note_dropped(const Work& work);

// All three keep to the calls with lower sequence numbers than the caller's, so a callback does not
// wait for what is queued behind it. The first two throw a failure of which the program has not
// heard.
void finish_on_accelerator(c10::DeviceIndex index);
void finish_group(const Group& group);
Works unfinished_batches(const Group& group);

// Call as the program ends. Such a failure then gives the process a non-zero status.
void check_for_unheard_failures();

}  // namespace pytorch_mpi::pending_calls
