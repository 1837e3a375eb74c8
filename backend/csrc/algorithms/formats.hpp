// How stored elements become the type that arithmetic is done in, a block at a time.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Arm's baseline has the vector instructions that we need; x86's does not.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define PYTORCH_MPI_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define PYTORCH_MPI_VECTORIZED
#endif

namespace pytorch_mpi::formats {

template <typename T>
struct Native {
  using Stored = T;
  using Wide = T;
  static const T* widen(const T* from, T*, size_t) { return from; }
};

template <typename T, typename WideType = float>
struct Converted {
  using Stored = T;
  using Wide = WideType;
  static const Wide* widen(const T* from, Wide* to, size_t count) {
    for (size_t i = 0; i < count; ++i) to[i] = static_cast<Wide>(from[i]);
    return to;
  }
  static void narrow(const Wide* from, T* to, size_t count) {
    for (size_t i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
  }
};

// c10's own conversion branches on NaN, which keeps the compiler from vectorising it.
struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  PYTORCH_MPI_VECTORIZED static const float* widen(const uint16_t* from, float* to, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const uint32_t bits = uint32_t{from[i]} << 16;
      std::memcpy(to + i, &bits, sizeof bits);
    }
    return to;
  }
  PYTORCH_MPI_VECTORIZED static void narrow(const float* from, uint16_t* to, size_t count) {
    constexpr uint32_t kNaN = 0x7fc00000;
    for (size_t i = 0; i < count; ++i) {
      uint32_t bits;
      std::memcpy(&bits, from + i, sizeof bits);
      const uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      to[i] = (from[i] != from[i] ? kNaN : nearest_even) >> 16;
    }
  }
};

#if defined(__aarch64__)
using Float16 = Converted<__fp16>;
#elif defined(__x86_64__)
struct Float16 : Converted<c10::Half> {
  static const float* widen(const c10::Half* from, float* to, size_t count) {
    const size_t done = has_f16c() ? widen_by_eights(from, to, count) : 0;
    Converted::widen(from + done, to + done, count - done);
    return to;
  }
  static void narrow(const float* from, c10::Half* to, size_t count) {
    const size_t done = has_f16c() ? narrow_by_eights(from, to, count) : 0;
    Converted::narrow(from + done, to + done, count - done);
  }

 private:
  // Older compilers cannot ask for F16C itself; every processor with AVX2 has it.
  static bool has_f16c() { return __builtin_cpu_supports("avx2"); }

  __attribute__((target("f16c"))) static size_t widen_by_eights(const c10::Half* from, float* to,
                                                                size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
    return i;
  }
  __attribute__((target("f16c"))) static size_t narrow_by_eights(const float* from, c10::Half* to,
                                                                 size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
    return i;
  }
};
#else
using Float16 = Converted<c10::Half>;
#endif

}  // namespace pytorch_mpi::formats
