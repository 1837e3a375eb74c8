// A gather behind a switch. A rank whose part is longer than a piece waits until the root asks for
// it with an empty message, so that the root's port has one sender at a time.
#include "algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {

// In each round, the root takes one rank's part.
bool gather_in_turns(const Call& call, Position here, size_t round, Steps& steps) {
  const int root = call.signature.root;
  if (here.rank != root) {
    const size_t pieces = here.pieces_in(call.inputs[root].size);
    if (round == 0 && pieces > 1) receive(steps, {}, root);
    send(steps, call.inputs[root].piece(round, here.piece_bytes), root);
    return round + 1 < pieces;
  }

  const auto ask = [&](int distance) {
    if (distance < here.size && call.outputs[here.after(distance)].size > here.piece_bytes)
      send(steps, {}, here.after(distance));
  };
  const int distance = round + 1, peer = here.after(distance);
  if (round == 0) {
    ask(distance);
    steps.push_back({Step::kCopy, 0, call.inputs[root], call.outputs[root]});
  }
  const size_t pieces = here.pieces_in(call.outputs[peer].size);
  for (size_t index = 0; index < pieces; ++index) {
    // One piece early, so that the link is not idle between two ranks.
    if (index + 1 == pieces) ask(distance + 1);
    receive(steps, call.outputs[peer].piece(index, here.piece_bytes), peer);
  }
  return distance + 1 < here.size;
}

}  // namespace pytorch_mpi::algorithms
