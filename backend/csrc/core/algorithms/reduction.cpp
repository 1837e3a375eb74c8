// Each rank owns a *share* of the elements. It collects every rank's contribution to that share and
// reduces them in rank order. As no partial result travels, half precision is rounded only once,
// and the bits do not depend on the tensor's size or on who reduced them.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {
namespace {

bool wants_result(const Signature& call, int rank) {
  return call.kind != CallKind::kReduce || rank == call.root;
}

}  // namespace

void agree_on_range(const Call& call, Position here, Steps& steps) {
  for (const Span input : call.inputs.empty() ? Spans{call.input} : call.inputs) {
    for (size_t index = 0; index < here.pieces_in(input.size); ++index)
      steps.push_back({Step::kMeasure, 0, input.piece(index, here.piece_bytes)});
  }
  for (int distance = 1; distance < here.size; ++distance)
    steps.push_back({Step::kSend, here.after(distance)});
  steps.push_back({Step::kAgree});
}

// Whoever wants a result owns all of it. A piece is sent in one round and reduced in the next.
bool reduce_in_one_step(const Call& call, Position here, size_t round, Steps& steps) {
  const auto contribution = [&](int owner) {
    return call.inputs.empty() ? call.input : call.inputs[owner];
  };
  bool has_more = false;
  for (int distance = 1; distance < here.size; ++distance) {
    const int owner = here.after(distance);
    if (!wants_result(call.signature, owner)) continue;
    if (round >= here.pieces_in(contribution(owner).size)) continue;
    send(steps, contribution(owner).piece(round, here.piece_bytes), owner);
    has_more = true;
  }
  if (!wants_result(call.signature, here.rank)) return has_more;

  const size_t pieces = here.pieces_in(call.output.size);
  if (round > 0 && round <= pieces) {
    steps.push_back({Step::kReduce, 0, contribution(here.rank).piece(round - 1, here.piece_bytes),
                     call.output.piece(round - 1, here.piece_bytes)});
    round_result(call, here, steps.back().output, steps);
  }
  return has_more || round < pieces;
}

// The shares are equal, and each owner delivers its result. That moves as few bytes as a ring, in
// two steps for any group size. A piece is sent, is reduced `lag` rounds later, and is received
// after as many again. Each round sends two pieces to every peer.
bool reduce_in_two_steps(const Call& call, Position here, size_t round, Steps& steps) {
  const size_t share_bytes = bytes_of_share(call, here.size);
  const size_t peers = here.size - 1;
  const size_t least_lag = here.pieces_in_flight > 1;
  const size_t lag = std::max(least_lag, (here.pieces_in_flight + peers - 1) / (2 * peers));
  const auto piece_of = [&](Span whole, int owner, size_t index) {
    return whole.piece(owner, share_bytes).piece(index, here.piece_bytes);
  };
  const auto has_piece = [&](int owner, size_t rounds_ago) {
    const size_t pieces = here.pieces_in(call.input.piece(owner, share_bytes).size);
    return round >= rounds_ago && round - rounds_ago < pieces;
  };

  for (int distance = 1; distance < here.size; ++distance) {
    const int owner = here.after(distance);
    if (has_piece(owner, 0)) send(steps, piece_of(call.input, owner, round), owner);
  }
  if (has_piece(here.rank, lag)) {
    steps.push_back({Step::kReduce, 0, piece_of(call.input, here.rank, round - lag),
                     piece_of(call.output, here.rank, round - lag)});
    round_result(call, here, steps.back().output, steps);
    for (int distance = 1; distance < here.size; ++distance) {
      const int peer = here.after(distance);
      if (wants_result(call.signature, peer)) steps.push_back({Step::kSend, peer});
    }
  }
  for (int distance = 1; distance < here.size; ++distance) {
    const int owner = here.before(distance);
    if (wants_result(call.signature, here.rank) && has_piece(owner, 2 * lag)) {
      receive(steps, piece_of(call.output, owner, round - 2 * lag), owner);
    }
  }
  return round + 1 < here.pieces_in(share_bytes) + 2 * lag;
}

}  // namespace pytorch_mpi::algorithms
