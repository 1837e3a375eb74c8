// The collectives that only move bytes.
#include <cstdint>
#include <cstring>

#include "algorithms/collectives.hpp"

namespace pytorch_mpi::algorithms {
namespace {

struct TreePosition {
  std::optional<int> parent;
  std::vector<int> children;
};

// A chain uses each link once, which is best when there are enough pieces to fill it. A binomial
// tree reaches everyone in the fewest steps.
TreePosition position_in_tree(const Context& context, int root, size_t pieces) {
  const int size = context.size();
  const int place = (context.rank() - root + size) % size;
  const auto rank_at = [&](int other_place) { return (other_place + root) % size; };
  TreePosition position;
  if (pieces >= static_cast<size_t>(size)) {
    if (place > 0) position.parent = rank_at(place - 1);
    if (place + 1 < size) position.children.push_back(rank_at(place + 1));
    return position;
  }
  for (int stride = 1; stride < size; stride *= 2) {
    if (stride <= place) {
      position.parent = rank_at(place - stride);
    } else if (place + stride < size) {
      position.children.push_back(rank_at(place + stride));
    }
  }
  return position;
}

template <typename T>
Span bytes_of(T* items, size_t count) {
  return {reinterpret_cast<std::byte*>(items), count * sizeof(T)};
}

}  // namespace

size_t longest(const Spans& spans) {
  size_t bytes = 0;
  for (const Span span : spans) bytes = std::max(bytes, span.size);
  return bytes;
}

Spans split_evenly(Span whole, int parts, size_t element_bytes) {
  const size_t part_bytes = divide_up(whole.size / element_bytes, parts) * element_bytes;
  Spans spans(parts);
  for (int part = 0; part < parts; ++part) spans[part] = whole.piece(part, part_bytes);
  return spans;
}

void copy_locally(Context& context, Span to, Span from) {
  if (from.size == 0 || to == from) return;
  if (context.device) {
    context.device->copy(to, from);
  } else {
    std::memcpy(to.data, from.data, from.size);
  }
}

// Everyone tells everyone, so that a time-out names exactly the ranks that are missing.
void barrier(Context& context) {
  Round round(context);
  for (int step = 1; step < context.size(); ++step) {
    round.receive({}, nullptr, context.peer_after(step), tags::kBarrier);
    round.send(nullptr, 0, context.peer_after(step), tags::kBarrier);
  }
  round.finish();
}

void broadcast(Context& context, Span data, int root) {
  if (context.size() == 1) return;
  const size_t piece_bytes = std::min(context.piece_bytes(), data.size);
  const size_t pieces = data.size ? divide_up(data.size, piece_bytes) : 0;
  const TreePosition tree = position_in_tree(context, root, pieces);

  // A piece is arriving, being passed on, or still leaving.
  constexpr size_t kSlots = 3;
  DeviceMemory* staged = staged_device(context.device);
  std::byte* slots = staged ? context.scratch.reserve(kSlots * piece_bytes, staged) : nullptr;
  const auto slot = [&](size_t index) {
    return staged ? slots + index % kSlots * piece_bytes : nullptr;
  };
  Round arriving[] = {Round(context), Round(context)};
  Round leaving[] = {Round(context), Round(context)};
  const auto expect = [&](size_t index) {
    if (!tree.parent || index >= pieces) return;
    arriving[index % 2].receive(data.piece(index, piece_bytes), slot(index), *tree.parent,
                                tags::kData);
  };

  expect(0);
  for (size_t index = 0; index < pieces; ++index) {
    const Span piece = data.piece(index, piece_bytes);
    leaving[index % 2].finish();
    expect(index + 1);
    arriving[index % 2].finish();
    if (staged && !tree.parent) staged->download(slot(index), piece);
    for (const int child : tree.children) {
      leaving[index % 2].send(staged ? slot(index) : piece.data, piece.size, child, tags::kData);
    }
  }
  for (Round& round : leaving) round.finish();
}

void all_to_all(Context& context, const Spans& inputs, const Spans& outputs) {
  const size_t most_bytes = std::max(longest(inputs), longest(outputs));
  if (most_bytes == 0) return;
  const size_t piece_bytes = std::min(context.piece_bytes(), most_bytes);
  const size_t rounds = divide_up(most_bytes, piece_bytes);

  DeviceMemory* staged = staged_device(context.device);
  const size_t row_bytes = staged ? (context.size() - 1) * piece_bytes : 0;
  std::byte* slots =
      staged ? context.scratch.reserve(kRoundsInFlight * 2 * row_bytes, staged) : nullptr;
  Round in_flight[] = {Round(context), Round(context)};

  for (size_t index = 0; index < rounds; ++index) {
    Round& round = in_flight[index % kRoundsInFlight];
    round.finish();
    std::byte* in_slots = slots + index % kRoundsInFlight * 2 * row_bytes;
    Outbox outbox(staged, in_slots + row_bytes, piece_bytes);
    for (int step = 1; step < context.size(); ++step) {
      const int peer = context.peer_after(step);
      if (const Span piece = inputs[peer].piece(index, piece_bytes); piece.size) {
        round.send(outbox.readable(piece), piece.size, peer, tags::kData);
      }
      if (const Span piece = outputs[peer].piece(index, piece_bytes); piece.size) {
        round.receive(piece, staged ? in_slots + (step - 1) * piece_bytes : nullptr, peer,
                      tags::kData);
      }
    }
    copy_locally(context, outputs[context.rank()].piece(index, piece_bytes),
                 inputs[context.rank()].piece(index, piece_bytes));
  }
  for (Round& round : in_flight) round.finish();
}

std::vector<std::string> all_gather_text(Context& context, std::string text) {
  Context on_host = context;
  on_host.device = nullptr;
  const int size = context.size();

  uint64_t length = text.size();
  std::vector<uint64_t> lengths(size);
  all_to_all(on_host, Spans(size, bytes_of(&length, 1)),
             split_evenly(bytes_of(lengths.data(), size), size, sizeof length));

  std::vector<std::string> texts(size);
  Spans outputs(size);
  for (int peer = 0; peer < size; ++peer) {
    texts[peer].resize(lengths[peer]);
    outputs[peer] = bytes_of(texts[peer].data(), lengths[peer]);
  }
  all_to_all(on_host, Spans(size, bytes_of(text.data(), text.size())), outputs);
  return texts;
}

}  // namespace pytorch_mpi::algorithms
