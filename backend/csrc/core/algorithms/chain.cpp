// An all-reduce for machines that each hold several consecutive ranks. A running result goes from
// each rank to the next, so that it leaves a machine once for all of its ranks. The last rank sends
// the total on a tour. Every piece moves on by one rank in each round.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {

bool all_reduce_by_chain(const Call& call, Position here, size_t round, Steps& steps) {
  if (round == 0) call_the_roll(here, steps);
  const int last = here.size - 1, index = here.machine_map.index_in_tour(last, here.rank);
  const size_t pieces = here.pieces_in(call.input.size);
  const auto has_piece = [&](size_t hops) { return round >= hops && round - hops < pieces; };
  const auto piece = [&](Span whole, size_t hops) {
    return whole.piece(round - hops, here.piece_bytes);
  };

  if (has_piece(here.rank)) {
    steps.push_back({here.rank == 0 ? Step::kLoad : Step::kFold, here.before(1),
                     piece(call.input, here.rank),
                     here.rank == last ? piece(call.output, last) : Span{}});
    if (here.rank < last) steps.push_back({Step::kSend, here.after(1)});
  }
  if (has_piece(last + index)) {
    if (index > 0) {
      receive(steps, piece(call.output, last + index),
              here.machine_map.rank_in_tour(last, index - 1));
    }
    if (index < last)
      steps.push_back({Step::kSend, here.machine_map.rank_in_tour(last, index + 1)});
  }
  return round + 1 < last + index + pieces;
}

}  // namespace pytorch_mpi::algorithms
