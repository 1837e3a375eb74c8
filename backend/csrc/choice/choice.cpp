#include "choice/choice.hpp"

namespace pytorch_mpi {
namespace {

using namespace algorithms;

// Up to this many bytes from all peers together, saving the second step beats sharing the work.
constexpr size_t kOneStepBytes = 64 << 10;
// A piece this small reaches the peer in the cache lines that announce it.
constexpr size_t kTinyBytes = 80;

bool is_worth_trading(const Call& call, int peer) {
  const size_t bytes = call.bytes_to(peer);
  return bytes > kTinyBytes && bytes == call.bytes_from(peer) && call.kernel.is_memory_bound;
}

Algorithm* algorithm_for(const Call& call, int rank, const Topology& topology, size_t piece_bytes) {
  const size_t size = topology.size();
  if (size == 1) return alone;
  const bool is_pair = size == 2 && topology.shares_memory;
  const bool fits_one_step = call.input.size * (size - 1) <= std::min(kOneStepBytes, piece_bytes);
  switch (call.signature.kind) {
    case CallKind::kBroadcast:
      return divide_up(call.input.size, piece_bytes) < size ? broadcast_by_tree
                                                            : broadcast_by_chain;
    case CallKind::kAllReduce:
      if (is_pair && is_worth_trading(call, 1 - rank)) return trade_in_pair;
      return fits_one_step ? reduce_in_one_step : reduce_in_two_steps;
    case CallKind::kReduce:
      // The root of a pair receives as many bytes in one step as in two.
      if (is_pair && call.kernel.is_memory_bound) return reduce_in_one_step;
      return fits_one_step ? reduce_in_one_step : reduce_in_two_steps;
    case CallKind::kReduceScatter:
      return reduce_in_one_step;
    case CallKind::kAllGather:
    case CallKind::kAllToAll:
      return is_pair && is_worth_trading(call, 1 - rank) ? trade_in_pair : exchange;
    default:
      return exchange;
  }
}

}  // namespace

Choice choose(const Call& call, int rank, const Topology& topology) {
  const size_t piece_bytes = topology.largest_piece - topology.largest_piece % kLargestElement;
  return {algorithm_for(call, rank, topology, piece_bytes), piece_bytes};
}

}  // namespace pytorch_mpi
