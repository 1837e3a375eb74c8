// Frames: what comes back out of them, and what happens if they are damaged.
#include <cmath>

#include "core/codecs/frames.hpp"
#include "floats.hpp"

namespace pytorch_mpi::tests {
namespace {

using Bytes = std::vector<std::byte>;
constexpr Coding kExact{Codec::kLossless, sizeof(float), &kFloat32};
constexpr Coding kLossy[] = {{Codec::kBfloat16, sizeof(float), &kFloat32},
                             {Codec::kInt8, sizeof(float), &kFloat32}};

// Empty if the piece goes as it is.
Bytes frame_of(codecs::Coder& coder, Span piece, const Coding& coding) {
  Bytes room(piece.size);
  const Span frame = coder.encode(piece, coding, span_of(room)).value_or(Span{});
  return {frame.data, frame.data + frame.size};
}

template <typename T>
std::vector<T> as_received(codecs::Coder& coder, std::vector<T> piece, const Coding& coding) {
  Bytes frame = frame_of(coder, span_of(piece), coding);
  if (frame.empty()) return piece;
  REQUIRE(frame.size() < span_of(piece).size);
  std::vector<T> received(piece.size());
  REQUIRE(coder.decode(span_of(frame), coding, span_of(received)));
  return received;
}

}  // namespace

TEST_CASE("a lossless frame gives the same bytes, at any length and width") {
  std::mt19937 random(1);
  codecs::Coder coder;
  size_t frames = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const Coding coding{Codec::kLossless, size_t{1} << random() % 5};
    Bytes piece(trial < 40 ? trial : random() % 300 * coding.word_bytes + (trial % 8 == 0));
    // Each plane has its own few bits that vary. The others are all set, as in NaNs, or all clear.
    const uint64_t varying = (uint64_t{random()} << 32 | random()) & random() * 0x100000001;
    for (size_t i = 0; i < piece.size(); ++i)
      piece[i] = std::byte((random() & varying >> i % 8 * 8) ^ -(trial % 2));
    REQUIRE(as_received(coder, piece, coding) == piece);
    frames += !frame_of(coder, span_of(piece), coding).empty();
  }
  CHECK(frames > 150);
}

TEST_CASE("frames are as short as the values allow, and noise goes as it is") {
  std::mt19937 random(2);
  codecs::Coder coder;
  Floats values = normal_floats(12 << 10, random);
  const auto ratio = [&](const Coding& coding) {
    return 1.0 * span_of(values).size / frame_of(coder, span_of(values), coding).size();
  };
  // The exponent of a normal value has 2.55 bits of entropy.
  CHECK(ratio(kExact) == doctest::Approx(32 / 26.55).epsilon(0.02));
  CHECK(ratio(kLossy[0]) == doctest::Approx(32 / 10.55).epsilon(0.04));
  CHECK(ratio(kLossy[1]) == doctest::Approx(32 / 8.1).epsilon(0.02));
  coder.round(span_of(values), kLossy[0]);
  CHECK(ratio(kExact) == doctest::Approx(32 / 10.55).epsilon(0.04));

  std::vector<uint32_t> noise(values.size());
  std::generate(noise.begin(), noise.end(), random);
  CHECK(frame_of(coder, span_of(noise), kExact).empty());
}

TEST_CASE("rows of different scales shrink nearly as well as rows of one") {
  std::mt19937 random(6);
  codecs::Coder coder;
  Floats values = normal_floats((12 << 10) + 5, random);
  const size_t of_one_scale = frame_of(coder, span_of(values), kExact).size();
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = std::ldexp(values[i], int(i / 768) * 13 - 110);
  CHECK(frame_of(coder, span_of(values), kExact).size() < 1.02 * of_one_scale);
  CHECK(have_same_bits(as_received(coder, values, kExact), values));
}

TEST_CASE("a lossy frame is within its bound, and loses nothing a second time") {
  std::mt19937 random(3);
  codecs::Coder coder;
  for (int trial = 0; trial < 560; ++trial) {
    const Coding& coding = kLossy[trial % 2];
    // From denormals to the largest floats.
    Floats values = normal_floats(40 + random() % 1200, random);
    for (float& value : values) value = std::ldexp(value, trial / 2 - 154);
    Floats rounded = values;
    coder.round(span_of(rounded), coding);
    REQUIRE(have_same_bits(as_received(coder, values, coding), rounded));
    REQUIRE(have_same_bits(as_received(coder, rounded, coding), rounded));

    float excess = 0;
    for (size_t first = 0; first < values.size(); first += 32) {
      const size_t end = std::min(first + 32, values.size());
      float largest = 0;
      for (size_t i = first; i < end; ++i) largest = std::max(largest, std::abs(values[i]));
      for (size_t i = first; i < end; ++i) {
        const float bound = trial % 2 ? largest / 127 : std::abs(values[i]) / 256;
        excess = std::max(excess, std::abs(rounded[i] - values[i]) - std::max(bound, 0x1p-127f));
      }
    }
    REQUIRE(excess == 0);
  }
}

TEST_CASE("a piece with a value that a lossy codec would spoil arrives exactly") {
  std::mt19937 random(4);
  codecs::Coder coder;
  for (const Coding& coding : kLossy) {
    for (const float special : {INFINITY, -INFINITY, NAN, -std::nanf("0x1234"), 0x1.fffffep127f}) {
      for (const size_t place : {0, 1023, 1024, 2050}) {
        Floats values = normal_floats(2051, random);
        values[place] = special;
        Floats rounded = values;
        coder.round(span_of(rounded), coding);
        CHECK(have_same_bits(rounded, values));
        CHECK(have_same_bits(as_received(coder, values, coding), values));
      }
    }
  }
}

TEST_CASE("a damaged frame is refused, and writes nothing") {
  std::mt19937 random(5);
  codecs::Coder coder;
  for (const Coding& coding : {kExact, kLossy[0], kLossy[1]}) {
    Floats values = normal_floats(300, random);
    const Bytes frame = frame_of(coder, span_of(values), coding);
    const Floats right = as_received(coder, values, coding);
    const auto is_refused = [&](Bytes damaged, size_t length, const Coding& expected) {
      Floats received(length);
      const bool is_taken = coder.decode(span_of(damaged), expected, span_of(received));
      // A few bits of Zstandard's format carry nothing.
      REQUIRE(have_same_bits(received, is_taken ? right : Floats(length)));
      return !is_taken;
    };
    size_t refused = 0;
    for (size_t at = 0; at < frame.size(); ++at) {
      Bytes damaged = frame;
      damaged[at] ^= std::byte(1 << random() % 8);
      refused += is_refused(damaged, values.size(), coding);
      REQUIRE(is_refused({frame.begin(), frame.begin() + at}, values.size(), coding));
    }
    CHECK(refused > 0.98 * frame.size());
    CHECK(is_refused(frame, values.size() - 1, coding));
    CHECK(is_refused(frame, values.size() + 1, coding));
    CHECK(is_refused(frame, values.size(), kExact) == is_lossy(coding.codec));

    // The head of this frame, before the planes of a longer piece.
    Floats longer = normal_floats(3000, random);
    Bytes oversized = frame_of(coder, span_of(longer), coding);
    std::copy_n(frame.begin(), 8, oversized.begin());
    CHECK(is_refused(oversized, values.size(), coding));
  }
}

}  // namespace pytorch_mpi::tests
