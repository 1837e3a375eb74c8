// Lets Ctrl-C end a wait. Python would act on it only once the call had returned.
#pragma once

#include <functional>

namespace pytorch_mpi::interrupts {

// Call once, with the GIL.
void install();
// Raises KeyboardInterrupt if Ctrl-C has ended a wait of this thread.
void raise_if_noticed();

// For methods that PyTorch calls with the GIL in some versions, and without it in others.
void run_without_gil(const std::function<void()>& action);
// Whether this thread is in an `except` block, or in a `finally` block because of an exception.
bool is_handling_exception();

}  // namespace pytorch_mpi::interrupts
