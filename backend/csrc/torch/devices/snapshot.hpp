// Keeps a call on the memory that its tensors had when it was made.
//
// A call reads its tensors after it has returned, and by then the program may have given them other
// memory, as with `t.data = other`, set_() or resize_(). NCCL takes the addresses at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace pytorch_mpi {

class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(const Snapshot&) = delete;
  ~Snapshot() { release(); }

  // Returns a tensor with the same shape and memory, which the program cannot reach. It must
  // outlast release(), and its elements must not be used after that. A sparse tensor stays as it
  // is, since its result is new memory.
  at::Tensor take(const at::Tensor& tensor, bool is_written);
  // Call before the program can learn that the call has ended. It never takes the GIL.
  void release();

 private:
  c10::Storage keep_allocated(const c10::Storage& storage);
  void forbid_resizing(c10::StorageImpl& storage);

  c10::SmallVector<void*, 4> blocks_;
  std::vector<c10::StorageImpl*> storages_;
};

}  // namespace pytorch_mpi
