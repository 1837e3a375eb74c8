#include "torch/devices/cuda_driver.hpp"

#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

namespace pytorch_mpi::cuda_driver {
namespace {

// As in cuda.h. Each function returns zero for success.
using RawStream = void*;
using DeviceAddress = unsigned long long;
using CounterOperation = int (*)(RawStream, DeviceAddress, uint32_t value, unsigned flags);
constexpr int kRelaxedCaptureMode = 2;

struct Functions {
  Functions() {
    if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return;
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void* const torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver || !torch) return;
    find(current_stream, torch, "aoti_torch_get_current_cuda_stream");
    if (!current_stream) return;
    find(context_device, driver, "cuCtxGetDevice");
    find(get_context, driver, "cuCtxGetCurrent");
    find(set_context, driver, "cuCtxSetCurrent");
    find(capture_status, driver, "cuStreamIsCapturing");
    find(exchange_capture_mode, driver, "cuThreadExchangeStreamCaptureMode");
    find(device_address, driver, "cuMemHostGetDevicePointer_v2");
    find(wait, driver, "cuStreamWaitValue32_v2");
    find(write, driver, "cuStreamWriteValue32_v2");
  }

  template <typename Function>
  static void find(Function& function, void* library, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
  }

  int32_t (*current_stream)(int32_t device, RawStream*) = nullptr;
  int (*context_device)(int*) = nullptr;
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;
  int (*capture_status)(RawStream, int*) = nullptr;
  int (*exchange_capture_mode)(int*) = nullptr;
  int (*device_address)(DeviceAddress*, void* host, unsigned flags) = nullptr;
  CounterOperation wait = nullptr;
  CounterOperation write = nullptr;
};

const Functions& functions() {
  static const Functions found;
  return found;
}

std::atomic<void*> shared_context{nullptr};

void* current_context() {
  void* context = nullptr;
  return functions().get_context && functions().get_context(&context) == 0 ? context : nullptr;
}

RawStream current_raw_stream(c10::Device device) {
  RawStream stream = nullptr;
  TORCH_CHECK(functions().current_stream(device.index(), &stream) == 0,
              "PyTorch has no current stream on ", device, ".");
  return stream;
}

void queue(CounterOperation operation, c10::Stream stream, Counter& counter, uint32_t value) {
  const c10::StreamGuard on_stream(stream);
  const IgnoringCaptures ignoring_captures;
  if (!current_context()) stream.query();  // Only the runtime gives a new thread its context.
  DeviceAddress address = 0;
  int error = functions().device_address(&address, &counter, 0);
  if (!error) error = operation(current_raw_stream(stream.device()), address, value, 0);
  TORCH_CHECK(!error, "a stream of this GPU cannot wait for the host (CUDA driver error ", error,
              "). Unset PYTORCH_MPI_DEVICE_WAIT.");
}

}  // namespace

std::optional<c10::Device> device_in_use() {
  int index = 0;
  if (!functions().context_device || functions().context_device(&index) != 0) return std::nullopt;
  return c10::Device(c10::kCUDA, index);
}

void share_context() {
  if (void* const context = current_context()) shared_context = context;
}

void adopt_context() {
  if (!shared_context || current_context()) return;
  functions().set_context(shared_context);
  thread_local const IgnoringCaptures for_good;
}

bool is_capturing(c10::Device device) {
  if (!device.is_cuda() || !functions().capture_status) return false;
  int status = 0;
  return functions().capture_status(current_raw_stream(device), &status) == 0 && status != 0;
}

IgnoringCaptures::IgnoringCaptures() {
  int mode = kRelaxedCaptureMode;
  const auto exchange = functions().exchange_capture_mode;
  if (exchange && exchange(&mode) == 0) mode_before_ = mode;
}

IgnoringCaptures::~IgnoringCaptures() {
  if (mode_before_) functions().exchange_capture_mode(&*mode_before_);
}

bool has_counters() {
  return functions().device_address && functions().wait && functions().write;
}

void queue_wait(c10::Stream stream, Counter& counter, uint32_t value) {
  queue(functions().wait, stream, counter, value);
}

void queue_write(c10::Stream stream, Counter& counter, uint32_t value) {
  queue(functions().write, stream, counter, value);
}

}  // namespace pytorch_mpi::cuda_driver
