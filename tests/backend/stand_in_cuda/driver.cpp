// The part of CUDA's driver that PyTorch, the backend and a CUDA-aware Open MPI call.
#include <cuda.h>

#include <utility>

#include "gpus.hpp"

using namespace stand_in;

namespace {

template <typename T, typename Value>
CUresult give(T* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

CUresult result(cudaError_t error) {
  return static_cast<CUresult>(error);
}

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);
}
CUcontext context_of(intptr_t device) {
  return reinterpret_cast<CUcontext>(device + 1);
}

std::atomic<uint32_t>* counter_at(CUdeviceptr address) {
  const bool is_mapped = gpus().memory.find(pointer(address)).has_value();
  return is_mapped ? static_cast<std::atomic<uint32_t>*>(pointer(address)) : nullptr;
}

thread_local CUcontext pushed_aside;

}  // namespace

extern "C" {

CUresult cuGetErrorString(CUresult, const char** text) {
  return give(text, "an error of the stand-in");
}

// Devices and contexts

CUresult cuInit(unsigned) {
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  return give(count, kDevices);
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  return give(device, index);
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return give(value, attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, gpus().contexts >> device & 1);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  gpus().contexts |= 1u << device;
  return give(context, context_of(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, Gpus::has_context ? context_of(Gpus::device) : nullptr);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) Gpus::device = reinterpret_cast<intptr_t>(context) - 1;
  return give(&Gpus::has_context, context != nullptr);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  cuCtxGetCurrent(&pushed_aside);
  return cuCtxSetCurrent(context);
}
CUresult cuCtxPopCurrent(CUcontext*) {
  return cuCtxSetCurrent(pushed_aside);
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Gpus::has_context ? give(device, Gpus::device) : CUDA_ERROR_INVALID_CONTEXT;
}

// Memory

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ++gpus().pointer_queries;
  const auto found = gpus().memory.find(pointer(address));
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  const bool is_pinned = found->device == kPinned;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(static_cast<unsigned*>(value),
                  is_pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return give(static_cast<CUcontext*>(value), context_of(std::max(found->device, 0)));
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  while (count--) cuPointerGetAttribute(values[count], attributes[count], address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  const auto found = gpus().memory.find(pointer(address));
  if (!found) return CUDA_ERROR_NOT_FOUND;
  *bytes = found->bytes;
  return give(start, reinterpret_cast<CUdeviceptr>(found->start));
}

CUresult cuMemHostRegister(void*, size_t, unsigned) {
  gpus().may_wait_for_device();
  return CUDA_SUCCESS;
}
CUresult cuMemHostUnregister(void*) {
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
  if (!Gpus::has_context) return CUDA_ERROR_INVALID_CONTEXT;
  return give(address, reinterpret_cast<CUdeviceptr>(host));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return result(gpus().copy(pointer(to), pointer(from), bytes, stream));
}

// Streams and events

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, reinterpret_cast<CUstream>(new Stream));
}
CUresult cuStreamDestroy(CUstream) {
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  return result(gpus().wait_for(end_of(gpus().stream(stream))));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const auto wanted = static_cast<cudaStreamCaptureMode>(*mode);
  const auto before = std::exchange(Captures::mode_of_thread, wanted);
  return give(mode, static_cast<CUstreamCaptureMode>(before));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  if (!Gpus::has_context) return CUDA_ERROR_INVALID_CONTEXT;
  const bool is_capturing = gpus().stream(stream).capture;
  return give(status,
              is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  const auto* counter = counter_at(address);
  if (!counter || flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_INVALID_VALUE;
  const auto may_start = [=, since = std::optional<Clock::time_point>()]() mutable {
    if (!since) since = Clock::now();
    if (gpus().watchdog > 0 && Clock::now() - *since > in_ticks(gpus().watchdog))
      gpus().fault(cudaErrorLaunchTimeout);
    return static_cast<int32_t>(*counter - value) >= 0;
  };
  return result(gpus().queue(stream, {.may_start = may_start}));
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  auto* counter = counter_at(address);
  if (!counter) return CUDA_ERROR_INVALID_VALUE;
  return result(gpus().queue(stream, {[=] { *counter = value; }}));
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return give(event, reinterpret_cast<CUevent>(new Mark));
}
CUresult cuEventDestroy(CUevent event) {
  delete reinterpret_cast<Mark*>(event);
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return give(reinterpret_cast<Mark*>(event), end_of(gpus().stream(stream)));
}
CUresult cuEventQuery(CUevent event) {
  return result(gpus().query(*reinterpret_cast<Mark*>(event)));
}

}  // extern "C"

// PyTorch and the plug-ins of Open MPI and UCX insist on these, and do without what they offer.
#define UNSUPPORTED(name)                   \
  CUresult unsupported_##name() asm(#name); \
  CUresult unsupported_##name() {           \
    return CUDA_ERROR_NOT_SUPPORTED;        \
  }

UNSUPPORTED(cuCtxGetId)
UNSUPPORTED(cuDeviceCanAccessPeer)
UNSUPPORTED(cuDeviceGetName)
UNSUPPORTED(cuDeviceGetPCIBusId)
UNSUPPORTED(cuDeviceGetUuid)
UNSUPPORTED(cuDevicePrimaryCtxRelease_v2)
UNSUPPORTED(cuDeviceTotalMem_v2)
UNSUPPORTED(cuGetProcAddress_v2)
UNSUPPORTED(cuIpcCloseMemHandle)
UNSUPPORTED(cuIpcGetEventHandle)
UNSUPPORTED(cuIpcGetMemHandle)
UNSUPPORTED(cuIpcOpenMemHandle_v2)
UNSUPPORTED(cuMemAllocManaged)
UNSUPPORTED(cuMemAlloc_v2)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemFree_v2)
UNSUPPORTED(cuMemGetAccess)
UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemPoolDestroy)
UNSUPPORTED(cuMemPoolExportPointer)
UNSUPPORTED(cuMemPoolExportToShareableHandle)
UNSUPPORTED(cuMemPoolGetAccess)
UNSUPPORTED(cuMemPoolImportFromShareableHandle)
UNSUPPORTED(cuMemPoolImportPointer)
UNSUPPORTED(cuMemPoolSetAccess)
UNSUPPORTED(cuMemRangeGetAttribute)
UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemcpyDtoDAsync_v2)
UNSUPPORTED(cuMemcpyHtoD_v2)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuPointerSetAttribute)
UNSUPPORTED(cuStreamAddCallback)
UNSUPPORTED(cuTensorMapEncodeTiled)
