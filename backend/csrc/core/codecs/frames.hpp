// A *frame* is a compressed piece: a short head, and then each of its planes through Zstandard,
// with that library's checksum.
#pragma once

#include <zstd.h>

#include <optional>

#include "core/base/compression.hpp"
#include "core/base/memory.hpp"

namespace pytorch_mpi::codecs {

// The size of the piece that a frame says it holds, or nothing if its head is damaged.
std::optional<size_t> piece_bytes_in(Span frame);

// It allocates nothing until it is used.
class Coder {
 public:
  // Returns the frame, at the front of `room`, or nothing if that would not be shorter than the
  // piece. What a lossy codec cannot take is coded without loss. `is_rounded` says that round() has
  // just taken this piece, and left its planes.
  std::optional<Span> encode(Span piece, const Coding& coding, Span room, bool is_rounded = false);
  // Returns false, and leaves `piece` alone, if the frame is damaged, is not of that size, or is
  // lossy in a way that `coding` is not.
  [[nodiscard]] bool decode(Span frame, const Coding& coding, Span piece);
  // Gives `piece` the values that a lossy frame of it would hold. Returns false if it cannot.
  bool round(Span piece, const Coding& coding);

 private:
  template <typename Context>
  using Owned = std::unique_ptr<Context, size_t (*)(Context*)>;

  Span scratch(size_t bytes);
  ZSTD_CCtx* compressor_for(bool is_promising);

  std::vector<std::byte> scratch_;
  Owned<ZSTD_CCtx> compressors_[2] = {{nullptr, ZSTD_freeCCtx}, {nullptr, ZSTD_freeCCtx}};
  Owned<ZSTD_DCtx> decompressor_{nullptr, ZSTD_freeDCtx};
};

}  // namespace pytorch_mpi::codecs
