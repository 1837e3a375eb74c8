// The part of CUDA's runtime that PyTorch needs for memory, copies, streams, events and capture.
// Any other call reaches the real runtime, and fails there for want of a driver.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <string>
#include <utility>

#include "gpus.hpp"

using namespace stand_in;

namespace {

// The kernels of torch.cuda._sleep, which register as PyTorch is loaded.
std::set<const void*>& sleeping_kernels() {
  static auto& kernels = *new std::set<const void*>;
  return kernels;
}

thread_local cudaStream_t stream_of_next_launch;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t noted(cudaError_t error) {
  if (error && error != cudaErrorNotReady) last_error = error;
  return error;
}

template <typename Call>
cudaError_t unsafe(Call call) {
  return noted(gpus().unless_faulted([&] {
    if (const cudaError_t refusal = gpus().captures.check_unsafe_call()) return refusal;
    gpus().may_wait_for_device();
    return call();
  }));
}

// Of compiled kernels, only the sleeping one does anything, at one cycle a nanosecond.
cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  const bool sleeps = sleeping_kernels().count(kernel);
  const std::chrono::nanoseconds time(sleeps ? *static_cast<int64_t*>(arguments[0]) : 0);
  return noted(gpus().launch(kernel, stream, {.takes = time}));
}

template <typename T, typename Value>
cudaError_t answer(T* place, Value value) {
  *place = value;
  return cudaSuccess;
}

struct Event {
  Mark mark{};
  bool is_timed;
  std::shared_ptr<Clock::time_point> time{};
};

Event& event_of(cudaEvent_t event) {
  gpus().enter();
  return *reinterpret_cast<Event*>(event);
}
Mark& mark_of(cudaEvent_t event) {
  return event_of(event).mark;
}

cudaError_t release(void* address) {
  gpus().scheduler.wait_until_at_most(0);
  const std::optional<Allocation> found = gpus().memory.forget(address);
  if (!found) return address ? cudaErrorInvalidValue : cudaSuccess;
  if (found->device == kPinned) munmap(address, found->bytes);
  gpus().memory.give_back(found->bytes);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaPeekAtLastError() {
  return gpus().sticky_error() ? gpus().sticky_error() : last_error;
}
cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}
cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return answer(count, visible && std::string(visible) == "0" ? 1 : kDevices);
}
cudaError_t cudaGetDevice(int* device) {
  return answer(device, Gpus::device);
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return answer(value, 1);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  Gpus::device = device;
  gpus().enter();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {.name = "stand-in GPU"};
  properties->major = 8;
  properties->minor = 6;
  properties->integrated = 1;
  properties->totalGlobalMem = Memory::kCapacity;
  properties->warpSize = 32;
  properties->multiProcessorCount = 16;
  properties->sharedMemPerBlock = 48 << 10;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 1536;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, 65535);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  return noted(gpus().unless_faulted([] {
    const cudaError_t refusal = gpus().captures.check_call_on_device();
    if (!refusal) gpus().scheduler.wait_until_at_most(0);
    return refusal;
  }));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = Memory::kCapacity;
  return answer(free, gpus().memory.free_bytes());
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return unsafe([&] {
    if (!gpus().memory.take(bytes)) return cudaErrorMemoryAllocation;
    std::byte* const start = gpus().memory.reserve(bytes);
    gpus().memory.add({start, bytes, Gpus::device});
    return answer(address, start);
  });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return unsafe([&] {
    if (!gpus().memory.take(bytes)) return cudaErrorMemoryAllocation;
    ++gpus().pinned_allocations;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    gpus().memory.add({static_cast<std::byte*>(start), bytes, kPinned});
    return answer(address, start);
  });
}

cudaError_t cudaFree(void* address) {
  return unsafe([&] { return release(address); });
}
cudaError_t cudaFreeHost(void* address) {
  return cudaFree(address);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (const auto found = gpus().memory.find(address)) {
    attributes->type = found->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(found->device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return noted(gpus().copy(to, from, bytes, stream));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return noted(
      gpus().queue(stream, {[=] { std::memset(gpus().memory.opened(to), value, bytes); }}));
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  gpus().enter();
  return answer(stream, reinterpret_cast<cudaStream_t>(new Stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return noted(gpus().query(end_of(gpus().stream(stream))));
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return noted(gpus().wait_for(end_of(gpus().stream(stream))));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Mark mark = mark_of(event);
  if (const cudaError_t refusal = gpus().captures.join(gpus().stream(stream), mark.capture))
    return noted(refusal);
  return noted(gpus().queue(stream, {.may_start = [mark] { return mark.is_passed(); }}));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  gpus().enter();
  return answer(event, reinterpret_cast<cudaEvent_t>(
                           new Event{.is_timed = !(flags & cudaEventDisableTiming)}));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event_of(event).is_timed) {
    const auto time = event_of(event).time = std::make_shared<Clock::time_point>();
    gpus().queue(stream, {[time] { *time = Clock::now(); }});
  }
  mark_of(event) = end_of(gpus().stream(stream));
  return noted(gpus().sticky_error());
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return noted(gpus().query(mark_of(event)));
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return noted(gpus().wait_for(mark_of(event)));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!event_of(start).time || !event_of(end).time) return noted(cudaErrorInvalidResourceHandle);
  if (!mark_of(start).is_passed() || !mark_of(end).is_passed()) return cudaErrorNotReady;
  const std::chrono::duration<float, std::milli> passed =
      *event_of(end).time - *event_of(start).time;
  return answer(milliseconds, passed.count());
}

// Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, std::exchange(Captures::mode_of_thread, *mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return noted(gpus().captures.begin(gpus().stream(stream), mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const cudaError_t error = gpus().captures.end(gpus().stream(stream));
  *graph = error ? nullptr : reinterpret_cast<cudaGraph_t>(stream);
  return noted(error);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Capture* capture = gpus().stream(stream).capture;
  return answer(status, !capture              ? cudaStreamCaptureStatusNone
                        : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                              : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  if (id) *id = reinterpret_cast<uintptr_t>(gpus().stream(stream).capture.load());
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, 1);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(runnable, reinterpret_cast<cudaGraphExec_t>(graph));
}
cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return cudaSuccess;
}

// What nvcc makes of a kernel and of its launch, in CUDA 12 and in CUDA 13

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  if (std::strstr(name, "spin_kernel")) sleeping_kernels().insert(kernel);
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return answer(&stream_of_next_launch, stream);
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return answer(stream, stream_of_next_launch);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return answer(handle, kernel);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

}  // extern "C"
