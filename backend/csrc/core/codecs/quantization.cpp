#include "core/codecs/quantization.hpp"

#include "core/base/float_bits.hpp"
#include "core/base/vectorized.hpp"
#include "core/codecs/planes.hpp"

namespace pytorch_mpi::codecs {
namespace {

constexpr size_t kBlockValues = 32;
// So many values at a time stay in the first-level cache.
constexpr size_t kBatchValues = 32 * kBlockValues;
constexpr int32_t kRoundsToInfinity = 0x7f7f8000, kInfinity = 0x7f800000;
constexpr int kMantissaBits = 23, kExponentBias = 127;
// A block's largest value is from 2^6 to 2^7 times its scale.
constexpr int kCodeBits = 6, kLargestCode = 127;

int32_t magnitude_of(float value) {
  return bits_of(value) & INT32_MAX;
}

// As integers, NaNs come above infinity. GCC would unroll a block's loop, and then not vectorize
// it.
inline int32_t largest_magnitude(const float* values, size_t count) {
  int32_t largest = 0;
#pragma GCC unroll 1
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_of(values[i]));
  return largest;
}

PYTORCH_MPI_VECTORIZED int32_t largest_finite_magnitude(const float* values, size_t count) {
  int32_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const int32_t magnitude = magnitude_of(values[i]);
    largest = std::max(largest, magnitude & -(magnitude < kInfinity));
  }
  return largest;
}

PYTORCH_MPI_VECTORIZED bool to_halves(const float* values, size_t count, uint16_t* halves) {
  for (size_t i = 0; i < count; ++i) halves[i] = to_bfloat16(values[i]);
  return largest_magnitude(values, count) < kRoundsToInfinity;
}

PYTORCH_MPI_VECTORIZED void from_halves(const uint16_t* halves, size_t count, float* values) {
  for (size_t i = 0; i < count; ++i) values[i] = from_bfloat16(halves[i]);
}

inline bool block_to_int8(const float* __restrict values, size_t count, int8_t* __restrict codes,
                          uint8_t& exponent) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const int32_t largest = largest_magnitude(values, count);
  // Never a denormal, which a rank might flush to zero.
  exponent = std::max(1, (largest >> kMantissaBits) - kCodeBits);
  const float inverse = float_of((2 * kExponentBias - exponent) << kMantissaBits);
  for (size_t i = 0; i < count; ++i) {
    const int32_t code = bits_of(values[i] * inverse + kRounder) - bits_of(kRounder);
    codes[i] = std::min(std::max(code, -kLargestCode), +kLargestCode);
  }
  return largest < kRoundsToInfinity;
}

inline void block_from_int8(const int8_t* __restrict codes, uint32_t exponent, size_t count,
                            float* __restrict values) {
  const float scale = float_of(exponent << kMantissaBits);
  for (size_t i = 0; i < count; ++i) values[i] = codes[i] * scale;
}

// Whole blocks are taken apart from the last, so that their loops have a known length.
PYTORCH_MPI_VECTORIZED bool to_int8(const float* values, size_t count, int8_t* codes,
                                    uint8_t* exponents) {
  bool fits = true;
  size_t at = 0;
  for (; at + kBlockValues <= count; at += kBlockValues)
    fits &= block_to_int8(values + at, kBlockValues, codes + at, *exponents++);
  return fits && (at == count || block_to_int8(values + at, count - at, codes + at, *exponents));
}

PYTORCH_MPI_VECTORIZED void from_int8(const int8_t* codes, const uint8_t* exponents, size_t count,
                                      float* values) {
  size_t at = 0;
  for (; at + kBlockValues <= count; at += kBlockValues)
    block_from_int8(codes + at, *exponents++, kBlockValues, values + at);
  if (at < count) block_from_int8(codes + at, *exponents, count - at, values + at);
}

}  // namespace

float largest_finite(Span piece, const Coding& coding) {
  const size_t total = piece.size / coding.word_bytes;
  alignas(64) float room[kBatchValues];
  int32_t largest = 0;
  for (size_t at = 0; at < total; at += kBatchValues) {
    const size_t count = std::min(kBatchValues, total - at);
    const float* values = coding.floats->widen(piece.data + at * coding.word_bytes, room, count);
    largest = std::max(largest, largest_finite_magnitude(values, count));
  }
  return float_of(largest);
}

size_t quantized_bytes(Codec codec, size_t count) {
  return count + (codec == Codec::kInt8 ? divide_up(count, kBlockValues) : count);
}

bool quantize(Span piece, const Coding& coding, std::byte* planes) {
  const size_t total = piece.size / coding.word_bytes;
  alignas(64) float room[kBatchValues];
  alignas(64) uint16_t halves[kBatchValues];
  for (size_t at = 0; at < total; at += kBatchValues) {
    const size_t count = std::min(kBatchValues, total - at);
    const float* values = coding.floats->widen(piece.data + at * coding.word_bytes, room, count);
    if (coding.codec == Codec::kInt8) {
      if (!to_int8(values, count, reinterpret_cast<int8_t*>(planes + at),
                   reinterpret_cast<uint8_t*>(planes + total + at / kBlockValues)))
        return false;
    } else {
      if (!to_halves(values, count, halves)) return false;
      split(reinterpret_cast<std::byte*>(halves), sizeof *halves, count, planes + at, total);
    }
  }
  return true;
}

void restore(const std::byte* planes, const Coding& coding, Span piece) {
  const size_t total = piece.size / coding.word_bytes;
  alignas(64) float values[kBatchValues];
  alignas(64) uint16_t halves[kBatchValues];
  for (size_t at = 0; at < total; at += kBatchValues) {
    const size_t count = std::min(kBatchValues, total - at);
    if (coding.codec == Codec::kInt8) {
      from_int8(reinterpret_cast<const int8_t*>(planes + at),
                reinterpret_cast<const uint8_t*>(planes + total + at / kBlockValues), count,
                values);
    } else {
      join(planes + at, total, reinterpret_cast<std::byte*>(halves), sizeof *halves, count);
      from_halves(halves, count, values);
    }
    coding.floats->narrow(values, piece.data + at * coding.word_bytes, count);
  }
}

}  // namespace pytorch_mpi::codecs
