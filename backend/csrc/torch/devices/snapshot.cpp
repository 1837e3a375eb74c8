#include "torch/devices/snapshot.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <mutex>
#include <unordered_map>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

// Resizing a storage frees its memory, whoever else holds the storage. For ordinary CPU memory we
// put that off, with a deleter of our own. Other allocators know their memory by its deleter, and
// would then ignore record_stream(), so their storages refuse to be resized meanwhile.
struct InUse {
  struct Block {
    int calls = 0;
    bool is_freed = false;
  };

  const c10::DeleterFnPtr free_block = c10::GetDefaultCPUAllocator()->raw_deleter();
  std::mutex mutex;  // A forked child may have got it locked.
  std::unordered_map<void*, Block> blocks;
  std::unordered_map<c10::StorageImpl*, int> storages;
};

InUse& in_use() {
  static InUse& instance = *new InUse;
  return instance;
}

void free_once_unused(void* block) {
  if (!session.is_forked_child) {
    const std::lock_guard lock(in_use().mutex);
    if (const auto found = in_use().blocks.find(block); found != in_use().blocks.end()) {
      found->second.is_freed = true;
      return;
    }
  }
  in_use().free_block(block);
}

bool is_ordinary(const c10::DataPtr& memory) {
  const c10::DeleterFnPtr deleter = memory.get_deleter();
  return (deleter == in_use().free_block || deleter == free_once_unused) && memory.get() &&
         memory.get() == memory.get_context();
}

}  // namespace

at::Tensor Snapshot::take(const at::Tensor& tensor, bool is_written) {
  if (tensor.layout() != at::kStrided || !tensor.has_storage()) return tensor;
  if (is_written) tensor.mutable_data_ptr();  // Copy-on-write memory is copied now.
  const c10::impl::ExcludeDispatchKeyGuard without_python(c10::python_ks);
  at::Tensor alias(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true));
  const c10::Storage& storage = tensor.storage();
  if (is_ordinary(storage.data_ptr())) {
    alias.unsafeGetTensorImpl()->set_storage_keep_dtype(keep_allocated(storage));
  } else {
    forbid_resizing(*storage.unsafeGetStorageImpl());
  }
  return alias;
}

c10::Storage Snapshot::keep_allocated(const c10::Storage& storage) {
  c10::DataPtr& memory = storage.mutable_data_ptr();
  const std::lock_guard lock(in_use().mutex);
  std::ignore = memory.compare_exchange_deleter(in_use().free_block, free_once_unused);
  ++in_use().blocks[blocks_.emplace_back(memory.get())].calls;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), {memory.get(), memory.device()}};
}

void Snapshot::forbid_resizing(c10::StorageImpl& storage) {
  const std::lock_guard lock(in_use().mutex);
  if (!storage.resizable() && !in_use().storages.count(&storage)) return;
  ++in_use().storages[storages_.emplace_back(&storage)];
  storage.set_resizable(false);
}

void Snapshot::release() {
  if ((blocks_.empty() && storages_.empty()) || session.is_forked_child) return;
  const std::lock_guard lock(in_use().mutex);
  for (void* block : std::exchange(blocks_, {})) {
    if (--in_use().blocks[block].calls > 0) continue;
    if (in_use().blocks.extract(block).mapped().is_freed) in_use().free_block(block);
  }
  for (c10::StorageImpl* storage : std::exchange(storages_, {})) {
    if (--in_use().storages[storage] > 0) continue;
    in_use().storages.erase(storage);
    storage->set_resizable(true);
  }
}

}  // namespace pytorch_mpi
