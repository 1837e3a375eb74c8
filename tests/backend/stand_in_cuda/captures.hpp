// What CUDA refuses while a graph is captured, as cuda.h has it at
// cuThreadExchangeStreamCaptureMode and driver_types.h at the errors. The graphs stay empty.
#pragma once

#include <driver_types.h>

#include "scheduler.hpp"

namespace stand_in {

struct Capture {
  const cudaStreamCaptureMode mode;
  const std::thread::id thread;
  // The first is where it began. The others have waited for one of its events.
  std::list<Stream*> streams;
  std::atomic<bool> is_invalid{false};
};

class Captures {
 public:
  static inline thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

  cudaError_t begin(Stream& stream, cudaStreamCaptureMode mode) {
    if (stream.capture) return cudaErrorIllegalState;
    const std::lock_guard lock(mutex_);
    stream.capture = new Capture{mode, std::this_thread::get_id(), {&stream}};
    ongoing_.push_back(stream.capture);
    return cudaSuccess;
  }

  // The capture stays allocated, since events may still name it.
  cudaError_t end(Stream& stream) {
    Capture* const capture = stream.capture;
    if (!capture) return cudaErrorIllegalState;
    const std::lock_guard lock(mutex_);
    if (capture->streams.front() != &stream) return cudaErrorStreamCaptureUnmatched;
    if (capture->mode != cudaStreamCaptureModeRelaxed && !is_own(*capture))
      return cudaErrorStreamCaptureWrongThread;
    for (Stream* each : capture->streams) each->capture = nullptr;
    ongoing_.remove(capture);
    return capture->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  }

  // For a stream that is to wait for an event.
  cudaError_t join(Stream& stream, Capture* of_event) {
    if (stream.capture == of_event) return cudaSuccess;
    if (stream.capture)
      return ruin(*stream.capture,
                  of_event ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureIsolation);
    const std::lock_guard lock(mutex_);
    if (!std::count(ongoing_.begin(), ongoing_.end(), of_event)) return cudaErrorInvalidValue;
    of_event->streams.push_back(&stream);
    stream.capture = of_event;
    return cudaSuccess;
  }

  // For the "potentially unsafe" calls: those that allocate, free, query or wait.
  cudaError_t check_unsafe_call() {
    if (mode_of_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    return ruin_all([](const Capture& capture) {
      if (is_own(capture)) return capture.mode != cudaStreamCaptureModeRelaxed;
      return mode_of_thread == cudaStreamCaptureModeGlobal &&
             capture.mode == cudaStreamCaptureModeGlobal;
    });
  }
  // For a call that involves every stream, which no mode allows.
  cudaError_t check_call_on_device() {
    return ruin_all([](const Capture&) { return true; });
  }

  static cudaError_t ruin(Capture& capture, cudaError_t error) {
    capture.is_invalid = true;
    return error;
  }

 private:
  static bool is_own(const Capture& capture) {
    return capture.thread == std::this_thread::get_id();
  }

  template <typename Filter>
  cudaError_t ruin_all(Filter is_affected) {
    const std::lock_guard lock(mutex_);
    cudaError_t error = cudaSuccess;
    for (Capture* capture : ongoing_) {
      if (is_affected(*capture)) error = ruin(*capture, cudaErrorStreamCaptureUnsupported);
    }
    return error;
  }

  std::mutex mutex_;
  std::list<Capture*> ongoing_;
};

}  // namespace stand_in
