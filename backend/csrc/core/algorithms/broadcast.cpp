// A chain uses each link once, which is best when there are enough pieces to fill it. A binomial
// tree reaches everyone in the fewest steps. A rank's *index* is its position in the root's tour.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {
namespace {

int parent_in_chain(int index) {
  return index - 1;
}

// Without its highest bit.
int parent_in_tree(int index) {
  return index - (1 << (31 - __builtin_clz(index)));
}

bool broadcast(const Call& call, Position here, size_t round, Steps& steps, int (*parent)(int)) {
  const int root = call.signature.root;
  const int index = here.machine_map.index_in_tour(root, here.rank);
  const auto rank_at = [&](int other) { return here.machine_map.rank_in_tour(root, other); };
  const Span piece = call.input.piece(round, here.piece_bytes);

  for (int other = 1; round == 0 && other < here.size; ++other) {
    if (other != index && parent(other) != index) send(steps, {}, rank_at(other));
  }
  if (index == 0) {
    steps.push_back({Step::kLoad, 0, piece});
  } else {
    receive(steps, piece, rank_at(parent(index)));
  }
  for (int other = index + 1; other < here.size; ++other) {
    if (parent(other) == index) steps.push_back({Step::kSend, rank_at(other)});
  }
  if (round + 1 < here.pieces_in(call.input.size)) return true;

  for (int other = 0; index > 0 && other < here.size; ++other) {
    if (other != index && other != parent(index)) receive(steps, {}, rank_at(other));
  }
  return false;
}

}  // namespace

bool broadcast_by_tree(const Call& call, Position here, size_t round, Steps& steps) {
  return broadcast(call, here, round, steps, parent_in_tree);
}

bool broadcast_by_chain(const Call& call, Position here, size_t round, Steps& steps) {
  return broadcast(call, here, round, steps, parent_in_chain);
}

}  // namespace pytorch_mpi::algorithms
