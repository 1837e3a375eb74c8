#include "core/schedules/schedule.hpp"

#include <cmath>

namespace pytorch_mpi {
namespace {

using namespace algorithms;

// Up to this many bytes from all peers together, saving the second step beats sharing the work.
constexpr size_t kOneStepBytes = 64 << 10;
// Between machines, the same may hold up to here. It is below the least that a lossy codec takes.
constexpr size_t kOneStepBytesWithDelay = 192 << 10;
// A piece this small reaches the peer in the cache lines that announce it.
constexpr size_t kTinyBytes = 80;

// The pieces in flight must fit the queue of a cheap switch's port, which holds about 128 KB.
constexpr size_t kPieceOnSlowLink = 48 << 10;
// On a faster link a piece lasts this long, which hides the latency and the cost of a message.
constexpr double kSecondsInPiece = 400e-6;

// Further pieces fill the link's delay, with a margin for a thread that is kept waiting. They wait
// at their sender, whose own link paces them, and so add little to a port's queue.
constexpr double kDelaysInFlight = 1.5;
// About what the lossless codec leaves of narrow floats.
constexpr double kShrunkShare = 0.6;
constexpr size_t kMostPiecesInFlight = 32;
// Cables have no queue to overflow. All of them are busy only if several pieces are under way to
// every peer, through whatever relays lie between.
constexpr size_t kPiecesForEachCabledPeer = 4;

// Pacing begins with a roll call. With a delay, that costs a call of up to so many more than it
// gains.
constexpr size_t kMostPiecesUnpaced = 4;

// Two ranks flood no port, so they can have more in flight, and longer pieces, which cost less for
// each byte. Still longer ones would be late to start a codec's pipeline.
constexpr double kPairsDelaysInFlight = 3;
constexpr double kPairsPieceIsLonger = 2.5;

// Up to here, a message to every peer at once costs less than several latencies in a row.
constexpr int kMostRanksAtOnce = 16;

constexpr size_t kLeastCompressedBytes = 64 << 10;
// Below this lie losses and metrics, which should stay exact, and there is little to gain.
constexpr size_t kLeastLossyBytes = 256 << 10;
// The codec must be so many times as fast as the link, since its thread also moves the bytes.
constexpr double kLeastLeadOfCodec = 2;

size_t total_bytes(const Spans& spans) {
  size_t bytes = 0;
  for (const Span span : spans) bytes += span.size;
  return bytes;
}

bool is_worth_trading(const Call& call, int peer) {
  const size_t bytes = call.bytes_to(peer);
  return bytes > kTinyBytes && bytes == call.bytes_from(peer) && call.kernel.is_memory_bound;
}

// In these every rank sends to all its peers at once, which takes the fewest steps.
Algorithm* direct_algorithm(const Call& call, int rank, const Topology& topology,
                            size_t piece_bytes) {
  const size_t size = topology.machine_map.size();
  if (size == 1) return alone;
  const bool is_pair = size == 2 && topology.shares_memory;
  const size_t from_peers = call.input.size * (size - 1);
  // The second step costs a delay, and saves this much on each link.
  const double saved = from_peers * (1 - 2.0 / size);
  const bool fits_one_step = from_peers <= std::min(kOneStepBytes, piece_bytes) ||
                             (from_peers <= kOneStepBytesWithDelay &&
                              saved < topology.speeds.rate * topology.speeds.delay);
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
      // With more than one piece, lending's single copy beats trading's two.
      if (!is_pair || call.bytes_to(1 - rank) > piece_bytes) return exchange;
      return is_worth_trading(call, 1 - rank) ? trade_in_pair : exchange;
    default:
      return exchange;
  }
}

// Compares what the busiest machine sends, in tensors.
bool does_chain_send_less(const MachineMap& machine_map) {
  const double by_chain = machine_map.machines() == 2 ? 1 : 2, size = machine_map.size();
  for (int machine = 0; machine < machine_map.machines(); ++machine) {
    const double own = machine_map.machine_of(0, machine).size();
    const double next = machine_map.machine_of(0, machine + 1).size();
    if (own * (size - own) + (size - next) > by_chain * size) return true;
  }
  return false;
}

bool goes_both_ways(const Topology& topology) {
  return topology.is_cabled && topology.machine_map.machines() > 2;
}

size_t piece_within(const Topology& topology, size_t bytes = SIZE_MAX) {
  bytes = std::min(bytes, topology.largest_piece);
  return bytes - bytes % kLargestElement;
}

Codec choose_codec(const Call& call, const Topology& topology) {
  const size_t bytes = call.input.size + total_bytes(call.inputs);
  if (call.kernel.floats && bytes >= kLeastLossyBytes) {
    if (topology.compression == Compression::kInt8) return Codec::kInt8;
    if (topology.compression == Compression::kBfloat16 && call.word_bytes > 2)
      return Codec::kBfloat16;
  }
  return choose_exact_codec(std::max(bytes, total_bytes(call.outputs)), topology);
}

// In the last round of doubling, each rank's input can be held nearly twice.
bool is_worth_doubling(const Call& call, const Topology& topology) {
  const size_t size = topology.machine_map.size();
  return size > kMostRanksAtOnce &&
         2 * size * call.input.size <= std::min(kOneStepBytes, topology.largest_piece);
}

// In whole pages, so that int8's blocks, and with them its results, do not depend on the rate.
size_t piece_for_link(const Topology& topology) {
  constexpr size_t kPage = 4 << 10;
  if (topology.speeds.outruns_cores) return kLargestPieceInLockstep;
  const size_t bytes = topology.speeds.rate * kSecondsInPiece;
  const size_t piece =
      std::max(kPieceOnSlowLink * std::max(topology.speeds.links, 1), bytes - bytes % kPage);
  return topology.machine_map.size() == 2 ? kPairsPieceIsLonger * piece : piece;
}

// That is two pieces for each peer, of which a port's queue can take two.
bool do_links_hold_a_round(const Topology& topology, size_t in_flight) {
  const size_t peers = topology.machine_map.size() - 1;
  return topology.machine_map.most_on_a_machine() == 1 && in_flight > kLeastPiecesInFlight &&
         in_flight + 2 >= 2 * peers;
}

// The algorithm is null where a direct one does not flood a port.
std::pair<Algorithm*, size_t> choose_for_switch(const Call& call, const Topology& topology,
                                                Codec codec, size_t in_flight) {
  const MachineMap& machine_map = topology.machine_map;
  // What counts is a piece's size on the wire, which only a lossy codec can promise.
  const size_t shrinkage = codec == Codec::kInt8 ? call.word_bytes : is_lossy(codec) ? 2 : 1;
  const size_t piece = shrinkage * piece_for_link(topology);
  const size_t unpaced_pieces = std::min(in_flight, kMostPiecesUnpaced);
  const auto floods = [&](size_t bytes) {
    return bytes * machine_map.most_on_a_machine() > unpaced_pieces * piece;
  };
  switch (call.signature.kind) {
    case CallKind::kBarrier:
      return {is_worth_doubling(call, topology) ? reduce_by_doubling : nullptr, SIZE_MAX};
    case CallKind::kGather:
      return {gather_in_turns, piece};
    case CallKind::kBroadcast:
      // Each port has one sender. Pieces are shortened only so that the chain fills soon.
      return {nullptr, 4 * piece};
    case CallKind::kAllReduce:
      if (is_worth_doubling(call, topology)) return {reduce_by_doubling, SIZE_MAX};
      if (topology.speeds.outruns_cores) {
        // In one step, each rank would add the other's rounded values to its own exact ones.
        const bool has_one_step =
            call.input.size <= piece_within(topology, piece) && !is_lossy(codec);
        return {has_one_step ? reduce_in_one_step : reduce_in_two_steps, piece};
      }
      if (!floods(call.input.size)) break;
      // A running result would lose precision at every machine.
      if (call.kernel.can_fold && !is_lossy(codec) && machine_map.is_consecutive() &&
          does_chain_send_less(machine_map)) {
        return {all_reduce_by_chain, piece};
      }
      // Each connection then keeps one rate throughout, so TCP need not find that anew, and the
      // links do not drain between two halves.
      if (do_links_hold_a_round(topology, in_flight) && !topology.is_cabled)
        return {reduce_in_two_steps, piece};
      return {all_reduce_pairwise, piece};
    case CallKind::kReduce:
      if (!floods(call.input.size)) break;
      // The root's port gets results, and the next round's first pieces too.
      return {reduce_pairwise, piece / 2};
    case CallKind::kAllGather:
      if (!floods(total_bytes(call.outputs))) break;
      return {all_gather_by_ring, piece};
    case CallKind::kReduceScatter:
      if (!floods(total_bytes(call.inputs))) break;
      return {reduce_scatter_pairwise, piece};
    case CallKind::kAllToAll:
      // With uneven parts, ranks may differ in the algorithm, but must not in the pieces.
      return {floods(total_bytes(call.inputs)) ? exchange_pairwise : nullptr, piece};
    default:
      break;
  }
  return {nullptr, SIZE_MAX};
}

}  // namespace

Codec choose_exact_codec(size_t bytes, const Topology& topology) {
  if (topology.compression == Compression::kOff || bytes < kLeastCompressedBytes)
    return Codec::kNone;
  const double rate = topology.speeds.rate * (goes_both_ways(topology) ? 2 : 1);
  const bool pays = topology.speeds.codec_rate >= kLeastLeadOfCodec * rate;
  return pays || topology.compression == Compression::kLossless ? Codec::kLossless : Codec::kNone;
}

size_t pieces_in_flight(const Topology& topology, bool counts_on_shrinking) {
  if (topology.speeds.outruns_cores) return 1;
  const bool may_shrink =
      counts_on_shrinking && choose_exact_codec(SIZE_MAX, topology) != Codec::kNone;
  const double piece =
      piece_within(topology, piece_for_link(topology)) * (may_shrink ? kShrunkShare : 1);
  const double delays = topology.machine_map.size() == 2 ? kPairsDelaysInFlight : kDelaysInFlight;
  const double more = std::round(topology.speeds.rate * topology.speeds.delay * delays / piece);
  const size_t least = topology.is_cabled
                           ? kPiecesForEachCabledPeer * (topology.machine_map.size() - 1)
                           : kLeastPiecesInFlight;
  return std::min<double>(least + more, kMostPiecesInFlight);
}

Schedule choose(const Call& call, int rank, const Topology& topology) {
  Schedule schedule{nullptr, SIZE_MAX, &topology.machine_map};
  if (topology.machine_map.machines() > 1) schedule.codec = choose_codec(call, topology);
  // More on the wire than was meant overflows a port, and TCP then stays slow for later calls too.
  const bool has_no_shared_port = !topology.crosses_a_switch() || topology.is_cabled;
  const bool shrinks_well = call.word_bytes == 2 && !is_lossy(schedule.codec);
  schedule.pieces_in_flight = pieces_in_flight(topology, has_no_shared_port || shrinks_well);
  schedule.goes_both_ways = goes_both_ways(topology);
  if (topology.crosses_a_switch() || schedule.pieces_in_flight != kLeastPiecesInFlight) {
    std::tie(schedule.algorithm, schedule.piece_bytes) =
        choose_for_switch(call, topology, schedule.codec, schedule.pieces_in_flight);
  } else if (topology.machine_map.machines() > 1) {
    schedule.piece_bytes = piece_for_link(topology);
  }
  schedule.piece_bytes = piece_within(topology, schedule.piece_bytes);
  if (!schedule.algorithm) {
    schedule.algorithm = direct_algorithm(call, rank, topology, schedule.piece_bytes);
  }
  return schedule;
}

bool Schedule::describe(const Call& call, int rank, size_t round, Steps& steps) const {
  Position here{rank,          machine_map->size(), piece_bytes,
                *machine_map,  pieces_in_flight,    is_lossy(codec),
                goes_both_ways};
  // An average of finite values is finite, however they are rounded.
  if (round == 0 && is_lossy(codec) && call.signature.operation != Operation::kAverage) {
    agree_on_range(call, here, steps);
    here.has_heard_from_all = true;
  }
  return algorithm(call, here, round, steps);
}

const char* Schedule::name() const {
  const std::pair<Algorithm*, const char*> names[] = {
      {alone, "local copy"},
      {exchange, "direct exchange"},
      {broadcast_by_tree, "tree"},
      {broadcast_by_chain, "chain"},
      {reduce_in_one_step, "direct reduction in one step"},
      {reduce_in_two_steps, "direct reduction in two steps"},
      {reduce_by_doubling, "doubling"},
      {trade_in_pair, "traded buffers"},
      {gather_in_turns, "one sender at a time"},
      {exchange_pairwise, "pairwise exchange"},
      {reduce_scatter_pairwise, "pairwise reduction"},
      {reduce_pairwise, "pairwise reduction and one sender at a time"},
      {all_gather_by_ring, "ring"},
      {all_reduce_pairwise, "pairwise reduction and ring"},
      {all_reduce_by_chain, "running result along a chain"}};
  return std::find_if(std::begin(names), std::end(names),
                      [&](const auto& entry) { return entry.first == algorithm; })
      ->second;
}

}  // namespace pytorch_mpi
