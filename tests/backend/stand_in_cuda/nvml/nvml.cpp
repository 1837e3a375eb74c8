// The little of NVML that tells an Orin from a Thor, and that UCX's CUDA module needs to load.
// With STAND_IN_NVML=orin, it lacks the call at which NCCL fails there.
#include <cstdlib>
#include <string_view>

namespace {

constexpr int kSuccess = 0, kNotSupported = 3;

}  // namespace

extern "C" {

int nvmlInit() {
  return kSuccess;
}
int nvmlInit_v2() {
  return kSuccess;
}
const char* nvmlErrorString(int) {
  return "an error of the stand-in";
}
int nvmlShutdown() {
  return kSuccess;
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return kSuccess;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** handle) {
  *handle = handle;
  return kSuccess;
}

int nvmlDeviceGetP2PStatus(void* one, void* other, int, int* status) {
  const char* board = std::getenv("STAND_IN_NVML");
  if (!one || !other || (board && std::string_view(board) == "orin")) return kNotSupported;
  *status = 0;
  return kSuccess;
}

}  // extern "C"
