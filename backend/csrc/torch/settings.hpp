// What the program and the PYTORCH_MPI_* variables chose. pytorch_mpi/settings.py reads the latter.
#pragma once

#include <cstddef>

namespace pytorch_mpi {

struct Settings {
  size_t chunk_bytes;
  bool direct_device_path;
  bool streams_wait;
  bool log;
  // Whether the program has named NCCL for such tensors, and so expects its behaviour.
  bool cpu_as_nccl = false;
  bool accelerator_as_nccl = false;
};

}  // namespace pytorch_mpi
