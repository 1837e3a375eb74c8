#include "core/codecs/planes.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "core/base/vectorized.hpp"

namespace pytorch_mpi::codecs {
namespace {

template <int kBits, typename Word>
Word rotate_top(Word word) {
  constexpr int kLowBits = 8 * sizeof(Word) - 16;
  const Word top = word >> kLowBits, rotated = (top << kBits | top >> (16 - kBits)) & 0xffff;
  return word ^ (top ^ rotated) << kLowBits;
}

template <typename Word>
PYTORCH_MPI_VECTORIZED void split_words(const std::byte* words, size_t count, std::byte* planes,
                                        size_t stride) {
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, words + i * sizeof word, sizeof word);
    word = rotate_top<1>(word);
    for (size_t plane = 0; plane < sizeof word; ++plane)
      planes[plane * stride + i] = static_cast<std::byte>(word >> 8 * plane);
  }
}

template <typename Word>
PYTORCH_MPI_VECTORIZED void join_words(const std::byte* planes, size_t stride, std::byte* words,
                                       size_t count) {
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    Word word = 0;
    for (size_t plane = 0; plane < sizeof word; ++plane)
      word |= static_cast<Word>(planes[plane * stride + i]) << 8 * plane;
    word = rotate_top<15>(word);
    std::memcpy(words + i * sizeof word, &word, sizeof word);
  }
}

}  // namespace

void split(const std::byte* words, size_t word_bytes, size_t count, std::byte* planes,
           size_t stride) {
  if (word_bytes == 1) std::copy_n(words, count, planes);
  if (word_bytes == 2) split_words<uint16_t>(words, count, planes, stride);
  if (word_bytes == 4) split_words<uint32_t>(words, count, planes, stride);
  if (word_bytes == 8) split_words<uint64_t>(words, count, planes, stride);
}

void join(const std::byte* planes, size_t stride, std::byte* words, size_t word_bytes,
          size_t count) {
  if (word_bytes == 1) std::copy_n(planes, count, words);
  if (word_bytes == 2) join_words<uint16_t>(planes, stride, words, count);
  if (word_bytes == 4) join_words<uint32_t>(planes, stride, words, count);
  if (word_bytes == 8) join_words<uint64_t>(planes, stride, words, count);
}

void find_levels(const std::byte* plane, size_t count, std::byte* levels) {
  for (size_t at = 0; at < count; at += kBytesInLevel) {
    const uint16_t length = std::min(kBytesInLevel, count - at);
    uint16_t sum = 0;
    for (size_t i = 0; i < length; ++i) sum += static_cast<uint8_t>(plane[at + i]);
    *levels++ = static_cast<std::byte>(sum / length);
  }
}

void add_levels(std::byte* plane, size_t count, const std::byte* levels, int sign) {
  for (size_t at = 0; at < count; at += kBytesInLevel) {
    const uint8_t level = sign * static_cast<int>(*levels++);
    for (size_t i = at; i < std::min(at + kBytesInLevel, count); ++i)
      plane[i] = static_cast<std::byte>(static_cast<uint8_t>(plane[i]) + level);
  }
}

}  // namespace pytorch_mpi::codecs
