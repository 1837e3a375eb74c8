// Two ranks that send each other equal amounts trade buffers back and forth. A rank refills a
// buffer as it reads it, so a cache line crosses between the cores once for each piece, and not
// once to be read and once more to be taken back.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {

bool trade_in_pair(const Call& call, Position here, size_t round, Steps& steps) {
  constexpr size_t kOffered = 2;
  const int peer = 1 - here.rank;
  const bool moves_only = !call.outputs.empty();
  const Span input = moves_only ? call.inputs[peer] : call.input;
  const Span output = moves_only ? call.outputs[peer] : call.output;
  const auto piece = [&](Span whole, size_t index) { return whole.piece(index, here.piece_bytes); };
  const size_t pieces = here.pieces_in(input.size);

  for (size_t index = 0; round == 0 && index < std::min(pieces, kOffered); ++index) {
    send(steps, piece(input, index), peer, Step::kOffer);
  }
  steps.push_back({Step::kTrade, peer, piece(input, round), piece(output, round),
                   piece(input, round + kOffered)});
  if (moves_only && round == 0)
    steps.push_back({Step::kCopy, 0, call.inputs[here.rank], call.outputs[here.rank]});
  return round + 1 < pieces;
}

}  // namespace pytorch_mpi::algorithms
