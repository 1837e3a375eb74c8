// What stand_in.py and stand_in_kernels.py call.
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
long stand_in_pointer_queries() {
  return gpus().pointer_queries;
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
void stand_in_model_kernels(double jitter) {
  gpus().model_kernels(jitter);
}
void stand_in_leave_free(size_t bytes) {
  gpus().memory.leave_free(bytes);
}
void stand_in_set_watchdog(double seconds) {
  gpus().watchdog = seconds;
}

}  // extern "C"
