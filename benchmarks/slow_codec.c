// Preloaded, it makes Zstandard as slow as on another core: coding a byte and decoding it take
// $SLOW_CODEC nanoseconds longer in all. It sleeps, since the test hosts share the real cores.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

typedef size_t Codec(void* context, void* to, size_t room, const void* from, size_t bytes);

static void linger(size_t bytes) {
  const long nanoseconds = bytes * atof(getenv("SLOW_CODEC")) / 2;
  const struct timespec time = {nanoseconds / 1000000000, nanoseconds % 1000000000};
  prctl(PR_SET_TIMERSLACK, 1);
  nanosleep(&time, NULL);
}

// Python loads the library for one module alone, where RTLD_NEXT does not look.
static Codec* real(const char* name) {
  return (Codec*)dlsym(dlopen("libzstd.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
}

size_t ZSTD_compress2(void* context, void* to, size_t room, const void* from, size_t bytes) {
  linger(bytes);
  return real("ZSTD_compress2")(context, to, room, from, bytes);
}

size_t ZSTD_decompressDCtx(void* context, void* to, size_t room, const void* from, size_t bytes) {
  linger(room);
  return real("ZSTD_decompressDCtx")(context, to, room, from, bytes);
}
