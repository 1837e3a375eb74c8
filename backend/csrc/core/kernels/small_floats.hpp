// Floating-point types of 8 and 16 bits, converted in software. Rounding is to nearest, ties to
// even.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/base/float_bits.hpp"

namespace pytorch_mpi::formats {

// What a value beyond the largest becomes. Only the first kind of type has an infinity, and the
// last has no negative zero, whose bits are its NaN.
enum class Overflow { kInfinity, kNan, kLargest, kUnsignedNan };

template <typename Bits, int kMantissaBits, int kBias, Overflow kOverflow, uint32_t kNan>
class SmallFloat {
 public:
  explicit SmallFloat(float value) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    const float magnitude = std::abs(value);
    // Adding 2^23 leaves the nearest integer in the low bits.
    uint32_t code = magnitude < smallest() * kFirstNormal
                        ? bits_of(magnitude / smallest() + 0x1p23f) - bits_of(0x1p23f)
                        : round_off(bits_of(magnitude) - kRebias, kDropped) >> kDropped;
    code = value != value ? kNan : std::min(code, kOverflowed);
    bits_ = kOverflow == Overflow::kUnsignedNan && code == 0 ? 0 : code | sign;
  }

  explicit operator float() const {
    const uint32_t code = bits_ & (kSign - 1);
    float magnitude =
        code < kFirstNormal ? code * smallest() : float_of((code << kDropped) + kRebias);
    if (kOverflow == Overflow::kInfinity && code >= kOverflowed)
      magnitude = code == kOverflowed ? INFINITY : NAN;
    if (code == kNan || bits_ == kNan) magnitude = NAN;
    return bits_ & kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kSign = 1u << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kFirstNormal = 1u << kMantissaBits;
  static constexpr uint32_t kRebias = (127u - kBias) << 23;
  static constexpr uint32_t kOverflowed = kOverflow == Overflow::kInfinity  ? kSign - kFirstNormal
                                          : kOverflow == Overflow::kLargest ? kNan - 1
                                                                            : kNan;
  static float smallest() { return float_of((128u - kBias - kMantissaBits) << 23); }

  Bits bits_;
};

using Half = SmallFloat<uint16_t, 10, 15, Overflow::kInfinity, 0x7e00>;
using E4M3 = SmallFloat<uint8_t, 3, 7, Overflow::kNan, 0x7f>;
using E4M3Saturating = SmallFloat<uint8_t, 3, 7, Overflow::kLargest, 0x7f>;
using E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Overflow::kUnsignedNan, 0x80>;
using E5M2 = SmallFloat<uint8_t, 2, 15, Overflow::kInfinity, 0x7f>;
using E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Overflow::kUnsignedNan, 0x80>;

}  // namespace pytorch_mpi::formats
