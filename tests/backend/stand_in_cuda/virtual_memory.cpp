// The driver's calls with which PyTorch's expandable_segments grow and shrink.
#include <cuda.h>

#include "gpus.hpp"

using namespace stand_in;

namespace {

// Physical memory lasts until its handle is released and it is no longer mapped.
struct Physical {
  ~Physical() { gpus().memory.give_back(bytes); }
  const size_t bytes;
  const int device;
};
using Handle = std::shared_ptr<Physical>;

std::mutex mutex;
std::map<CUdeviceptr, Handle>& mappings = *new std::map<CUdeviceptr, Handle>;

Handle& handle_of(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Handle*>(handle);
}

// Returns false unless the range consists of whole mappings.
template <typename Action>
bool for_each_mapping(CUdeviceptr start, size_t bytes, Action action) {
  const std::lock_guard lock(mutex);
  for (const CUdeviceptr end = start + bytes; start != end;) {
    const auto found = mappings.find(start);
    if (found == mappings.end() || start + found->second->bytes > end) return false;
    start += found->second->bytes;
    action(found);
  }
  return true;
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = Memory::kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(gpus().memory.reserve(bytes));
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemAddressFree(CUdeviceptr, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  if (bytes % Memory::kGranularity) return CUDA_ERROR_INVALID_VALUE;
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_SUPPORTED;
  gpus().may_wait_for_device();
  if (!gpus().memory.take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new Handle(new Physical{bytes, properties->location.id}));
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete &handle_of(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  const std::lock_guard lock(mutex);
  const bool is_mapped = offset == 0 && bytes == handle_of(handle)->bytes &&
                         mappings.try_emplace(start, handle_of(handle)).second;
  return is_mapped ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Only this makes a mapping usable.
CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc*, size_t) {
  const bool is_whole = for_each_mapping(start, bytes, [](auto mapping) {
    const auto& [address, physical] = *mapping;
    gpus().memory.add(
        {reinterpret_cast<std::byte*>(address), physical->bytes, physical->device, true});
  });
  return is_whole ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Unlike cudaFree, it need not wait for the kernels that use the memory.
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  gpus().may_wait_for_device();
  const bool is_whole = for_each_mapping(start, bytes, [](auto mapping) {
    gpus().memory.forget(reinterpret_cast<void*>(mapping->first));
    mappings.erase(mapping);
  });
  return is_whole ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
