// A float32's bits, and the bfloat16 that is their upper half.
#pragma once

#include <cstdint>
#include <cstring>

namespace pytorch_mpi {

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_of(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Leaves the nearest value with `dropped` fewer bits, with ties to even, in the upper bits.
constexpr uint32_t round_off(uint32_t bits, int dropped) {
  return bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1);
}

// It may turn a NaN into an infinity.
inline uint16_t to_bfloat16(float value) {
  return round_off(bits_of(value), 16) >> 16;
}

inline float from_bfloat16(uint16_t half) {
  return float_of(uint32_t{half} << 16);
}

}  // namespace pytorch_mpi
