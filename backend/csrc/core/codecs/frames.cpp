#include "core/codecs/frames.hpp"

#include <array>
#include <cstring>

#include "core/codecs/planes.hpp"
#include "core/codecs/quantization.hpp"

namespace pytorch_mpi::codecs {
namespace {

struct Head {
  uint32_t piece_bytes;
  Codec codec;
  uint8_t word_bytes;
  uint16_t check;

  // Any one damaged byte changes it.
  uint16_t right_check() const {
    return ~(piece_bytes ^ piece_bytes >> 16 ^ static_cast<int>(codec) ^ word_bytes << 8);
  }
};

std::optional<Head> head_of(Span frame) {
  Head head;
  if (frame.size < sizeof head) return std::nullopt;
  std::memcpy(&head, frame.data, sizeof head);
  return head.check == head.right_check() ? std::optional(head) : std::nullopt;
}

// How many times as often as in noise two bytes are equal, in a sample of `byte_at(0)` to
// `byte_at(count - 1)`. It costs far less than finding out by compressing.
template <typename ByteAt>
double repetition(size_t count, ByteAt byte_at) {
  constexpr size_t kSamples = 256;
  // Odd, so as not to meet the same column of a matrix each time.
  const size_t gap = count / kSamples | 1;
  std::array<uint16_t, 256> seen{};
  size_t samples = 0, equal_pairs = 0;
  for (size_t i = 0; i < count; i += gap, ++samples)
    equal_pairs += seen[static_cast<uint8_t>(byte_at(i))]++;
  return samples < 2 ? 0 : 2.0 * equal_pairs * seen.size() / (samples * (samples - 1));
}

// Each byte is `step` after the last.
bool is_promising(const std::byte* bytes, size_t count, size_t step = 1) {
  return repetition(count, [&](size_t i) { return bytes[i * step]; }) > 1.5;
}

// A lossless frame ends with the levels of its last plane. They are zero where they do not help,
// as among values of one scale, or among many zeros.
size_t lossless_bytes(size_t piece_bytes, size_t count) {
  return piece_bytes + divide_up(count, kBytesInLevel);
}

void take_out_levels(std::byte* plane, size_t count, std::byte* levels) {
  find_levels(plane, count, levels);
  const auto levelled = [&](size_t i) {
    return static_cast<int>(plane[i]) - static_cast<int>(levels[i / kBytesInLevel]);
  };
  if (repetition(count, levelled) > 1.1 * repetition(count, [&](size_t i) { return plane[i]; })) {
    add_levels(plane, count, levels, -1);
  } else {
    std::fill_n(levels, divide_up(count, kBytesInLevel), std::byte{0});
  }
}

bool has_promising_plane(Span piece, size_t word_bytes) {
  for (size_t plane = word_bytes; plane-- > 0;) {
    if (is_promising(piece.data + plane, piece.size / word_bytes, word_bytes)) return true;
  }
  return false;
}

template <typename Context>
Context* allocated(Context* context) {
  if (!context) throw std::bad_alloc();
  return context;
}

}  // namespace

std::optional<size_t> piece_bytes_in(Span frame) {
  const std::optional<Head> head = head_of(frame);
  return head ? std::optional<size_t>(head->piece_bytes) : std::nullopt;
}

std::optional<Span> Coder::encode(Span piece, const Coding& coding, Span room, bool is_rounded) {
  if (piece.size <= sizeof(Head)) return std::nullopt;
  room = room.slice(0, piece.size - 1);
  const bool has_words = can_split(coding.word_bytes) && piece.size % coding.word_bytes == 0;
  const uint8_t word_bytes = has_words ? coding.word_bytes : 1;
  const size_t count = piece.size / word_bytes;
  Head head{static_cast<uint32_t>(piece.size), coding.codec, word_bytes, 0};

  Span planes = scratch(lossless_bytes(piece.size, count));
  if (is_rounded || (is_lossy(coding.codec) && quantize(piece, coding, planes.data))) {
    planes.size = quantized_bytes(coding.codec, count);
  } else if (has_promising_plane(piece, word_bytes)) {
    head.codec = Codec::kLossless;
    split(piece.data, word_bytes, count, planes.data, count);
    take_out_levels(planes.data + piece.size - count, count, planes.data + piece.size);
  } else {
    return std::nullopt;
  }

  size_t used = sizeof head;
  for (size_t offset = 0; offset < planes.size; offset += count) {
    const Span plane = planes.slice(offset, count), rest = room.slice(used, SIZE_MAX);
    // Most blocks of int8 codes are nearly noise, and a tenth fewer bytes would not pay for the
    // time.
    const bool are_codes = head.codec == Codec::kInt8 && offset == 0;
    ZSTD_CCtx* compressor = compressor_for(!are_codes && is_promising(plane.data, plane.size));
    const size_t written = ZSTD_compress2(compressor, rest.data, rest.size, plane.data, plane.size);
    if (ZSTD_isError(written)) return std::nullopt;
    used += written;
  }
  head.check = head.right_check();
  std::memcpy(room.data, &head, sizeof head);
  return room.slice(0, used);
}

bool Coder::decode(Span frame, const Coding& coding, Span piece) {
  const std::optional<Head> head = head_of(frame);
  if (!head || head->piece_bytes != piece.size) return false;
  if (!can_split(head->word_bytes) || piece.size % head->word_bytes) return false;
  const bool is_exact = head->codec == Codec::kLossless;
  const bool is_as_asked = is_lossy(coding.codec) && head->codec == coding.codec &&
                           head->word_bytes == coding.word_bytes;
  if (!is_exact && !is_as_asked) return false;

  const size_t count = piece.size / head->word_bytes;
  const Span planes =
      scratch(is_exact ? lossless_bytes(piece.size, count) : quantized_bytes(coding.codec, count));
  const Span body = frame.slice(sizeof(Head), SIZE_MAX);
  if (!decompressor_) decompressor_.reset(allocated(ZSTD_createDCtx()));
  if (ZSTD_decompressDCtx(decompressor_.get(), planes.data, planes.size, body.data, body.size) !=
      planes.size)
    return false;
  if (is_exact) {
    add_levels(planes.data + piece.size - count, count, planes.data + piece.size, 1);
    join(planes.data, count, piece.data, head->word_bytes, count);
  } else {
    restore(planes.data, coding, piece);
  }
  return true;
}

bool Coder::round(Span piece, const Coding& coding) {
  const Span planes = scratch(piece.size);
  if (!quantize(piece, coding, planes.data)) return false;
  restore(planes.data, coding, piece);
  return true;
}

Span Coder::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return {scratch_.data(), bytes};
}

// The gain is in the Huffman code, and short matches among exponents only spoil it. So the search
// is made too weak to find more than runs. At the lowest level, a plane is copied as it is.
ZSTD_CCtx* Coder::compressor_for(bool is_promising) {
  Owned<ZSTD_CCtx>& compressor = compressors_[is_promising];
  if (compressor) return compressor.get();
  compressor.reset(allocated(ZSTD_createCCtx()));
  const auto set = [&](ZSTD_cParameter name, int value) {
    ZSTD_CCtx_setParameter(compressor.get(), name, value);
  };
  set(ZSTD_c_compressionLevel, is_promising ? 1 : ZSTD_minCLevel());
  set(ZSTD_c_hashLog, ZSTD_cParam_getBounds(ZSTD_c_hashLog).lowerBound);
  set(ZSTD_c_minMatch, ZSTD_cParam_getBounds(ZSTD_c_minMatch).upperBound);
  set(ZSTD_c_checksumFlag, 1);
  return compressor.get();
}

}  // namespace pytorch_mpi::codecs
