// Lets Ctrl-C end a wait. Python would act on it only once the call had returned.
#pragma once

namespace pytorch_mpi::interrupts {

// Call once, with the GIL.
void install();
// Raises KeyboardInterrupt if Ctrl-C has ended a wait of this thread.
void raise_if_noticed();

}  // namespace pytorch_mpi::interrupts
