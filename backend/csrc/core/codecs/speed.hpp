// How fast this core compresses.
#pragma once

#include <random>

#include "core/base/float_bits.hpp"
#include "core/base/waiting.hpp"
#include "core/codecs/frames.hpp"

namespace pytorch_mpi::codecs {

// In bytes a second, for coding and decoding them without loss. The sample is normally distributed
// bfloat16. A wait for the core can only make a try slower, so the best counts.
inline double measure_speed() {
  constexpr size_t kBytes = 48 << 10;
  constexpr int kTries = 8;
  std::vector<uint16_t> words(kBytes / 2), frame(kBytes / 2);
  std::minstd_rand random;
  std::normal_distribution<float> normal;
  for (uint16_t& word : words) word = bits_of(normal(random)) >> 16;
  const Span piece{reinterpret_cast<std::byte*>(words.data()), kBytes};
  const Span room{reinterpret_cast<std::byte*>(frame.data()), kBytes};
  const Coding coding{Codec::kLossless, sizeof(uint16_t)};
  Coder coder;
  std::chrono::duration<double> best = Clock::duration::max();
  for (int turn = 0; turn < kTries; ++turn) {
    const auto start = Clock::now();
    if (!coder.decode(coder.encode(piece, coding, room).value(), coding, piece)) return 0;
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  return kBytes / best.count();
}

}  // namespace pytorch_mpi::codecs
