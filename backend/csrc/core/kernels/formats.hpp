// How stored elements become the type that arithmetic is done in, a block at a time.
#pragma once

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/base/vectorized.hpp"
#include "core/kernels/small_floats.hpp"

namespace pytorch_mpi::formats {

template <typename T>
struct Native {
  using Stored = T;
  using Wide = T;
  static const T* widen(const T* from, T*, size_t) { return from; }
  static void narrow(const T* from, T* to, size_t count) {
    std::memcpy(to, from, count * sizeof(T));
  }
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
  // The sum of two sources, in one pass.
  static void add(T* sums, const T* left, const T* right, size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      sums[i] = static_cast<T>(static_cast<Wide>(left[i]) + static_cast<Wide>(right[i]));
    }
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  PYTORCH_MPI_VECTORIZED static const float* widen(const uint16_t* from, float* to, size_t count) {
    for (size_t i = 0; i < count; ++i) to[i] = from_bfloat16(from[i]);
    return to;
  }
  PYTORCH_MPI_VECTORIZED static void narrow(const float* from, uint16_t* to, size_t count) {
    constexpr uint32_t kNan = 0x7fc00000;
    for (size_t i = 0; i < count; ++i)
      to[i] = to_bfloat16(from[i] != from[i] ? float_of(kNan) : from[i]);
  }

  // Two elements to a word, which needs no shuffles. Nor does a NaN need care: its lower half is
  // zero here, so rounding leaves it a NaN.
  PYTORCH_MPI_VECTORIZED static void add(uint16_t* sums, const uint16_t* left,
                                         const uint16_t* right, size_t count) {
    typedef uint32_t Pair __attribute__((may_alias, aligned(2)));
    constexpr uint32_t kUpper = 0xffff0000;
    const auto add_pair = [](uint32_t a, uint32_t b) {
      return (round_off(bits_of(float_of(a & kUpper) + float_of(b & kUpper)), 16) & kUpper) |
             round_off(bits_of(float_of(a << 16) + float_of(b << 16)), 16) >> 16;
    };
#pragma omp simd
    for (size_t i = 0; i < count / 2; ++i) {
      reinterpret_cast<Pair*>(sums)[i] =
          add_pair(reinterpret_cast<const Pair*>(left)[i], reinterpret_cast<const Pair*>(right)[i]);
    }
    if (count % 2) sums[count - 1] = add_pair(left[count - 1], right[count - 1]);
  }
};

#if defined(__aarch64__)
// GCC converts __fp16 one element at a time, although these instructions are in Arm's baseline.
struct Float16 : Converted<__fp16> {
  static const float* widen(const __fp16* from, float* to, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) vst1q_f32(to + i, load_four(from + i));
    Converted::widen(from + i, to + i, count - i);
    return to;
  }
  static void narrow(const float* from, __fp16* to, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) vst1_f16(to + i, vcvt_f16_f32(vld1q_f32(from + i)));
    Converted::narrow(from + i, to + i, count - i);
  }
  static void add(__fp16* sums, const __fp16* left, const __fp16* right, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
      vst1_f16(sums + i, vcvt_f16_f32(vaddq_f32(load_four(left + i), load_four(right + i))));
    }
    Converted::add(sums + i, left + i, right + i, count - i);
  }

 private:
  static float32x4_t load_four(const __fp16* from) { return vcvt_f32_f16(vld1_f16(from)); }
};
#elif defined(__x86_64__)
#define PYTORCH_MPI_F16C __attribute__((target("f16c")))

struct Float16 : Converted<Half> {
  static const float* widen(const Half* from, float* to, size_t count) {
    const size_t done = has_f16c() ? widen_by_eights(from, to, count) : 0;
    Converted::widen(from + done, to + done, count - done);
    return to;
  }
  static void narrow(const float* from, Half* to, size_t count) {
    const size_t done = has_f16c() ? narrow_by_eights(from, to, count) : 0;
    Converted::narrow(from + done, to + done, count - done);
  }
  static void add(Half* sums, const Half* left, const Half* right, size_t count) {
    const size_t done = has_f16c() ? add_by_eights(sums, left, right, count) : 0;
    Converted::add(sums + done, left + done, right + done, count - done);
  }

 private:
  // Older compilers cannot ask for F16C itself; every processor with AVX2 has it.
  static bool has_f16c() { return __builtin_cpu_supports("avx2"); }

  PYTORCH_MPI_F16C static __m256 load_eight(const Half* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  PYTORCH_MPI_F16C static void store_eight(Half* to, __m256 values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  // Each returns how many elements it has done.
  PYTORCH_MPI_F16C static size_t widen_by_eights(const Half* from, float* to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(to + i, load_eight(from + i));
    return i;
  }
  PYTORCH_MPI_F16C static size_t narrow_by_eights(const float* from, Half* to, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) store_eight(to + i, _mm256_loadu_ps(from + i));
    return i;
  }
  PYTORCH_MPI_F16C static size_t add_by_eights(Half* sums, const Half* left, const Half* right,
                                               size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
      store_eight(sums + i, _mm256_add_ps(load_eight(left + i), load_eight(right + i)));
    }
    return i;
  }
};
#else
using Float16 = Converted<Half>;
#endif

}  // namespace pytorch_mpi::formats
