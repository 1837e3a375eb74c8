// All-to-all, and with the right spans also all-gather, gather, scatter and barrier.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {
namespace {

bool receives(const Signature& call, int rank) {
  if (call.kind == CallKind::kGather) return rank == call.root;
  return call.kind != CallKind::kScatter || rank != call.root;
}

}  // namespace

bool alone(const Call& call, Position, size_t, Steps& steps) {
  const Span input = call.inputs.empty() ? call.input : call.inputs[0];
  steps.push_back({Step::kCopy, 0, input, call.outputs.empty() ? call.output : call.outputs[0]});
  return false;
}

// A piece is received in the round after the one in which it is sent.
bool exchange(const Call& call, Position here, size_t round, Steps& steps) {
  // A loan makes the sender wait for its receiver, which costs nothing only in these.
  const CallKind kind = call.signature.kind;
  const bool waits_for_all = kind == CallKind::kAllGather || kind == CallKind::kAllToAll;
  bool has_more = false;
  for (int distance = 1; distance < here.size; ++distance) {
    const int peer = here.after(distance);
    const size_t pieces = here.pieces_in(call.inputs[peer].size);
    if (!receives(call.signature, peer) || round >= pieces) continue;
    send(steps, call.inputs[peer].piece(round, here.piece_bytes), peer,
         waits_for_all ? Step::kLend : Step::kSend);
    has_more = true;
  }
  // Whole, because a long memcpy spares the cache, and only once the peers have work.
  if (round == 0)
    steps.push_back({Step::kCopy, 0, call.inputs[here.rank], call.outputs[here.rank]});
  if (!receives(call.signature, here.rank)) return has_more;

  for (int distance = 1; distance < here.size; ++distance) {
    const int peer = here.before(distance);
    const size_t pieces = here.pieces_in(call.outputs[peer].size);
    if (round > 0 && round <= pieces) {
      receive(steps, call.outputs[peer].piece(round - 1, here.piece_bytes), peer);
    }
    has_more |= round < pieces;
  }
  return has_more;
}

}  // namespace pytorch_mpi::algorithms
