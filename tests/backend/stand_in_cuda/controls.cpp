// What stand_in.py calls.
#include <vector>

#include "gpus.hpp"

using stand_in::gpus;

extern "C" {

long stand_in_contexts() {
  return gpus().contexts;
}
long stand_in_copies() {
  return gpus().copies;
}
long stand_in_unfinished_copies() {
  return gpus().unfinished_copies;
}
long stand_in_pinned_allocations() {
  return gpus().pinned_allocations;
}
long stand_in_pinned_bytes() {
  return gpus().memory.pinned_bytes();
}

void stand_in_be_strict(bool is_strict) {
  gpus().be_strict(is_strict);
}
void stand_in_model_copies(double latency, double jitter, double rate, unsigned seed) {
  gpus().model_copies(latency, jitter, rate, seed);
}

// A kernel for strided tensors, which is given the address of every element.
void stand_in_copy_elements(void* stream, void** to, void** from, size_t count, size_t bytes) {
  const auto copy = [to = std::vector(to, to + count), from = std::vector(from, from + count),
                     bytes] {
    for (size_t i = 0; i < to.size(); ++i)
      std::memcpy(gpus().memory.opened(to[i]), gpus().memory.opened(from[i]), bytes);
  };
  gpus().queue(stream, {copy, std::chrono::milliseconds(1)});
}

}  // extern "C"
