// Collectives over spans, built on non-blocking sends and receives.
//
// Data travels in *pieces* of bounded size. A *round* moves one piece to and from each peer, and
// two rounds are in flight at once. A piece that cannot go straight from or to its place passes
// through a *slot* of scratch memory. Pieces depend only on the group's size and the chunk size,
// so ranks agree on them wherever their tensors live.
#pragma once

#include <string>
#include <vector>

#include "algorithms/kernels.hpp"
#include "algorithms/memory.hpp"
#include "communicator/communicator.hpp"

namespace pytorch_mpi::algorithms {

constexpr size_t kRoundsInFlight = 2;

struct Context {
  Communicator& communicator;
  Scratch& scratch;
  size_t chunk_bytes;
  Duration timeout;
  DeviceMemory* device = nullptr;  // Where all spans live; null for the host.

  int rank() const { return communicator.rank(); }
  int size() const { return communicator.size(); }
  // Each rank starts with a different peer, so that they do not all address one at once.
  int peer_after(int steps) const { return (rank() + steps) % size(); }

  // Smaller in large groups, which bounds the scratch memory. It never cuts an element.
  size_t piece_bytes() const {
    const size_t bytes = std::min(chunk_bytes, 4 * chunk_bytes / size());
    return std::max(kLargestElement, bytes - bytes % kLargestElement);
  }
};

// One span for each rank of the group. An empty one takes no part.
using Spans = std::vector<Span>;

// Cuts a span into nearly equal parts of whole elements.
Spans split_evenly(Span whole, int parts, size_t element_bytes);

void barrier(Context& context);
void broadcast(Context& context, Span data, int root);

// Sends inputs[r] to rank r and receives outputs[r] from it. With the right spans this is also
// all-gather, gather and scatter. Only this rank's own input and output may be the same memory.
void all_to_all(Context& context, const Spans& inputs, const Spans& outputs);

// Every rank's text, of any length.
std::vector<std::string> all_gather_text(Context& context, std::string text);

// In reductions, `output` may be the very span that this rank contributes to it.
void all_reduce(Context& context, Span input, Span output, Kernel kernel);
void reduce(Context& context, Span input, Span output, Kernel kernel, int root);
void reduce_scatter(Context& context, const Spans& inputs, Span output, Kernel kernel);

// Shared by the algorithms.
void copy_locally(Context& context, Span to, Span from);
size_t longest(const Spans& spans);

// Hands out the pieces of one round for MPI to read, staging them if need be.
class Outbox {
 public:
  Outbox(DeviceMemory* staged, std::byte* slots, size_t slot_bytes)
      : staged_(staged), next_slot_(slots), slot_bytes_(slot_bytes) {}

  const std::byte* readable(Span piece) {
    if (!staged_) return piece.data;
    if (piece == last_piece_) return next_slot_ - slot_bytes_;  // The same for several peers.
    staged_->download(next_slot_, piece);
    last_piece_ = piece;
    return std::exchange(next_slot_, next_slot_ + slot_bytes_);
  }

 private:
  DeviceMemory* staged_;
  std::byte* next_slot_;
  size_t slot_bytes_;
  Span last_piece_;
};

// The messages of one round, and the uploads that have to follow them.
class Round {
 public:
  explicit Round(Context& context) : context_(context) {}

  void send(const std::byte* data, size_t bytes, int peer, int tag) {
    requests_.push_back(context_.communicator.send(data, bytes, peer, tag));
  }
  // With a slot, the piece arrives there and is uploaded afterwards.
  void receive(Span piece, std::byte* slot, int peer, int tag) {
    requests_.push_back(
        context_.communicator.receive(slot ? slot : piece.data, piece.size, peer, tag));
    if (slot) uploads_.emplace_back(piece, slot);
  }
  void finish() {
    context_.communicator.wait(requests_, context_.timeout);
    for (const auto& [piece, slot] : uploads_) context_.device->upload(piece, slot);
    uploads_.clear();
  }

 private:
  Context& context_;
  Requests requests_;
  std::vector<std::pair<Span, const std::byte*>> uploads_;
};

}  // namespace pytorch_mpi::algorithms
