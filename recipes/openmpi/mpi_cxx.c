/* libmpi_cxx.so.40, for libraries that were compiled beside Open MPI 4, as PyTorch often is.
 *
 * Open MPI 5 has no C++ bindings, and those of 4 do not load beside it. Merely including 4's mpi.h
 * in C++ makes a library need the five functions below, though it never calls them.
 */
#include <stdio.h>
#include <stdlib.h>

#define REMOVED(name)                                                                    \
  void name(void) {                                                                      \
    fputs("error: a library uses MPI's C++ bindings, which Open MPI 5 lacks\n", stderr); \
    abort();                                                                             \
  }

REMOVED(_ZN3MPI4CommC2Ev)         // MPI::Comm::Comm()
REMOVED(_ZN3MPI3Win4FreeEv)       // MPI::Win::Free()
REMOVED(_ZN3MPI8Datatype4FreeEv)  // MPI::Datatype::Free()
REMOVED(ompi_mpi_cxx_op_intercept)
REMOVED(ompi_op_set_cxx_callback)
