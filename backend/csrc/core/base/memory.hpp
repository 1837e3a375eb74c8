// The memory that the engine works on, with no knowledge of tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace pytorch_mpi {

// Contiguous bytes, on the host or on a device.
struct Span {
  std::byte* data = nullptr;
  size_t size = 0;

  // Cut short, or empty, where it runs past the end.
  Span slice(size_t offset, size_t bytes) const {
    offset = std::min(offset, size);
    return {data + offset, std::min(bytes, size - offset)};
  }
  Span piece(size_t index, size_t piece_bytes) const {
    return slice(index * piece_bytes, piece_bytes);
  }
  bool overlaps(Span other) const {
    return size && other.size && data < other.data + other.size && other.data < data + size;
  }
  bool operator==(Span other) const { return data == other.data && size == other.size; }
};

// One span for each rank of a group.
using Spans = std::vector<Span>;

inline size_t divide_up(size_t dividend, size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

inline Spans split_evenly(Span whole, int parts) {
  Spans spans(parts);
  for (int part = 0; part < parts; ++part) spans[part] = whole.piece(part, whole.size / parts);
  return spans;
}

// Bytes on their way. With a buffer they are the engine's own, and last as long as it is held.
// Without one they are borrowed.
struct Piece {
  Span bytes;
  std::shared_ptr<std::byte> buffer{};
  bool is_on_device = false;
};

// Polls a copy that runs in the background.
using IsDone = std::function<bool()>;

}  // namespace pytorch_mpi
