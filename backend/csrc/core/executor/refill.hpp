// The inner loop of Step::kTrade.
#pragma once

#include <cstring>

#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi {

inline void prefetch_for_writing(const std::byte* address) {
#if defined(__x86_64__)
  // Without -mprfchw the builtin asks only to read. Processors that lack this ignore it.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Takes the peer's piece from `buffer`, and leaves the step's refill there, which is no longer.
inline void consume_and_refill(Kernel kernel, int rank, const algorithms::Step& step,
                               std::byte* buffer) {
  // Short, so that the loads from the other core and from main memory are under way together.
  constexpr size_t kBlockBytes = 512;
  static_assert(kBlockBytes % kLargestElement == 0);
  constexpr size_t kBufferLookAhead = 2048;
  constexpr size_t kInputLookAhead = 4096;
  constexpr size_t kCacheLine = 64;

  for (size_t offset = 0; offset < step.input.size; offset += kBlockBytes) {
    const Span next = step.refill.slice(offset, kBlockBytes);
    for (size_t line = 0; line < next.size; line += kCacheLine) {
      prefetch_for_writing(buffer + offset + line + kBufferLookAhead);
      __builtin_prefetch(next.data + line + kInputLookAhead, 0, 2);
    }
    const Span own = step.input.slice(offset, kBlockBytes);
    if (kernel.reduce) {
      const std::byte* sources[2];
      sources[rank] = own.data;
      sources[1 - rank] = buffer + offset;
      kernel.reduce(step.output.data + offset, sources, 2, own.size / kernel.element_bytes);
    } else {
      std::memcpy(step.output.data + offset, buffer + offset, own.size);
    }
    if (next.size) std::memcpy(buffer + offset, next.data, next.size);
  }
}

}  // namespace pytorch_mpi
