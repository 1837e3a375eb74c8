// Algorithms say what one rank does in a collective. They touch no data and wait for nothing.
//
// Data travels in *pieces* of bounded size. An algorithm describes one *round* of steps at a time,
// in which each piece of a peer moves on by one stage. The executor takes the steps in order, and
// between two ranks messages arrive in the order in which they were sent.
//
// Two rules hold for every algorithm:
// - It finishes if no more than `pieces_in_flight` + 1 of a rank's messages may wait at one peer.
// - A rank that takes a result has heard from every other rank, if only by an empty message, or
//   from ranks that had. So none takes a result from a call that some rank made differently.
#pragma once

#include <optional>

#include "core/base/call.hpp"
#include "core/base/machine_map.hpp"

namespace pytorch_mpi::algorithms {

// With one, a link would be idle after each piece for as long as the next takes to be sent. Only
// two ranks in lockstep have so few.
constexpr size_t kLeastPiecesInFlight = 2;

// The executor holds one *current piece*, which a step may replace.
struct Step {
  enum Kind {
    kLoad,     // `input` becomes the current piece.
    kSend,     // Sends the current piece to `peer`.
    kReceive,  // The next message of `peer` goes to `output`, and becomes the current piece.
    kAwait,    // Waits until the next message of `peer` is here, and leaves it for a kReduce.
    kReduce,   // Combines `input` and every peer's next message, in rank order. The result becomes
               // the current piece, and goes to `output` unless that is empty.
    kFold,     // As kReduce, with only the message of `peer`, which is the rank before this one.
    kCopy,     // From `input` to `output`.
    kOffer,    // As kSend, and where memory is shared, `peer` keeps the buffer for its kTrade.
    kLend,     // As kSend, and where it can, `peer` reads the piece in place before the call ends.
    kTrade,    // As kReduce, or kReceive if the call has no kernel. Then offers `refill`, if any.
    kAppend,   // The next message of `peer`, which is as long as the current piece, is added to it.
    kCombine,  // Reduces the current piece into `output`. It holds every rank's input, from this
               // rank's on and round the ring.
    kMeasure,  // The largest finite magnitude in `input` and earlier ones becomes the current
               // piece.
    kAgree,    // Takes that of every peer. If the sum could overflow, the call loses nothing.
    kRound,    // `output` gets the values that a lossy frame of it holds, and becomes the current
               // piece.
  };

  Kind kind;
  int peer = 0;
  Span input{};
  Span output{};
  Span refill{};
};

using Steps = std::vector<Step>;

struct Position {
  int rank;
  int size;
  size_t piece_bytes;
  const MachineMap& machine_map;
  size_t pieces_in_flight = kLeastPiecesInFlight;
  bool is_lossy = false;
  bool goes_both_ways = false;  // Round the ring of machines.
  bool has_heard_from_all = false;

  // Each rank starts with a different peer, so that they do not all address one at once.
  int after(int distance) const { return (rank + distance) % size; }
  int before(int distance) const { return (rank + size - distance) % size; }
  // An empty span has one, which is empty.
  size_t pieces_in(size_t bytes) const {
    return std::max<size_t>(1, divide_up(bytes, piece_bytes));
  }
};

// Appends the steps of a round, and returns whether another round follows.
using Algorithm = bool(const Call& call, Position here, size_t round, Steps& steps);

Algorithm alone;
Algorithm exchange;
Algorithm broadcast_by_tree;
Algorithm broadcast_by_chain;
Algorithm reduce_in_one_step;
Algorithm reduce_in_two_steps;
Algorithm reduce_by_doubling;
Algorithm trade_in_pair;
Algorithm exchange_pairwise;
Algorithm reduce_scatter_pairwise;
Algorithm gather_in_turns;
Algorithm reduce_pairwise;
Algorithm all_gather_by_ring;
Algorithm all_reduce_pairwise;
Algorithm all_reduce_by_chain;

// Comes before a lossy sum. Whether a sum overflows can turn on the last bit of its smallest term,
// so no rank can tell from its own values whether it may round them.
void agree_on_range(const Call& call, Position here, Steps& steps);

// What each rank reduces of an all-reduce. The last shares may be shorter, or empty.
inline size_t bytes_of_share(const Call& call, int ranks) {
  const size_t element_bytes = call.kernel.element_bytes;
  return divide_up(call.input.size / element_bytes, ranks) * element_bytes;
}

inline void send(Steps& steps, Span piece, int peer, Step::Kind how = Step::kSend) {
  steps.push_back({Step::kLoad, 0, piece});
  steps.push_back({how, peer});
}

inline void receive(Steps& steps, Span piece, int peer) {
  steps.push_back({Step::kReceive, peer, {}, piece});
}

// The owner of an all-reduce's result must keep what the others will get. It rounds that just
// before sending it, so that it is quantized only once.
inline void round_result(const Call& call, Position here, Span piece, Steps& steps) {
  if (here.is_lossy && call.signature.kind == CallKind::kAllReduce)
    steps.push_back({Step::kRound, 0, {}, piece});
}

// Every rank hears from every other before any data moves. So they start together, and a time-out
// names the rank that is missing, and not a neighbour that waits for it too.
inline void call_the_roll(Position here, Steps& steps) {
  if (here.has_heard_from_all) return;
  for (int distance = 1; distance < here.size; ++distance) send(steps, {}, here.after(distance));
  for (int distance = 1; distance < here.size; ++distance)
    receive(steps, {}, here.before(distance));
}

}  // namespace pytorch_mpi::algorithms
