// A *plane* holds the same byte of every word. The exponents of a model's values are much alike,
// and their mantissas are noise, so only apart does either compress or pass quickly.
//
// A word's top 16 bits are first rotated by one, so that the exponent of a float32 or bfloat16
// fills one plane. The low half stays apart from the sign, because under autocast it is all zeros.
#pragma once

#include <cstddef>

namespace pytorch_mpi::codecs {

inline bool can_split(size_t word_bytes) {
  return word_bytes == 1 || word_bytes == 2 || word_bytes == 4 || word_bytes == 8;
}

// Each plane starts `stride` bytes after the one before.
void split(const std::byte* words, size_t word_bytes, size_t count, std::byte* planes,
           size_t stride);
void join(const std::byte* planes, size_t stride, std::byte* words, size_t word_bytes,
          size_t count);

// The rows of a gradient differ in scale. Taking each stretch's *level*, its mean, from a plane of
// exponents leaves them closer together.
constexpr size_t kBytesInLevel = 128;
void find_levels(const std::byte* plane, size_t count, std::byte* levels);
// `sign` is 1 or -1. The sums wrap round.
void add_levels(std::byte* plane, size_t count, const std::byte* levels, int sign);

}  // namespace pytorch_mpi::codecs
