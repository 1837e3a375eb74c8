// The calls that a program may rely on without waiting for their handles.
//
// NCCL's calls are kernels. So synchronising the device finishes them, as does destroying their
// group, and a group's collectives run behind its batches of sends and receives. If one fails, its
// watchdog ends the process. Our threads' work is unknown to the device, so it is listed here.
#pragma once

#include "group/work.hpp"

namespace pytorch_mpi::pending_calls {

// These keep no handle alive. Set the work's `group` first.
void add(const c10::intrusive_ptr<Work>& work, c10::Device device, bool is_batch);
void remove(const Work& work);
// For a work that is about to be destroyed. A failure of which nobody has heard stays listed.
void note_dropped(const Work& work);

// All three keep to the calls that come before the caller's turn, so a callback does not wait for
// what is queued behind it. The first two throw a failure of which the program has not heard.
void finish_on_accelerator(c10::DeviceIndex index);
void finish_group(const GroupStatus& group);
std::vector<c10::intrusive_ptr<Work>> unfinished_batches(const GroupStatus& group);

// Call as the program ends. Such a failure then gives the process a non-zero status.
void check_for_unheard_failures();

}  // namespace pytorch_mpi::pending_calls
