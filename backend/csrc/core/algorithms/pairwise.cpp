// Schedules for a switch, in which a machine receives from about one other at a time. If all sent
// to all at once, a port's queue would overflow, and TCP would back off.
//
// A rank sends `pieces_in_flight` pieces, and after that one more for each that arrives.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {
namespace {

// An all-reduce finishes one *stripe* of all shares before it begins the next. Reducing reads a
// tensor faster than the link carries it, and gathering reads nothing. In turns, they give a
// device's copies time to keep up. Each turn costs the link about half of what is in flight, so a
// stripe has up to so many times that.
constexpr size_t kMostFlightsInStripe = 11;
constexpr size_t kLongestStripe = 8 << 20;

size_t most_pieces(const Spans& spans, Position here) {
  size_t bytes = 0;
  for (const Span span : spans) bytes = std::max(bytes, span.size);
  return here.pieces_in(bytes);
}

// Takes the turns from `first` to before `end`, and gives so many turns `ahead`.
template <typename Give, typename Take>
void look_ahead(size_t first, size_t end, size_t ahead, Give give, Take take) {
  for (size_t turn = 0; first == 0 && turn < ahead; ++turn) give(turn);
  for (size_t turn = first; turn < end; ++turn) {
    take(turn);
    give(turn + ahead);
  }
}

// One round of a *pairwise exchange*. Its turn k goes to the rank k after, and comes from the rank
// k before. `part(peer)` is all that goes to a peer, and `take(peer)` takes its piece of the round.
template <typename Part, typename Take>
void take_turns(Part part, Take take, Position here, size_t round, Steps& steps) {
  const size_t peers = here.size - 1;
  const auto give = [&](size_t turn) {
    const int peer = here.after(1 + turn % peers);
    const size_t index = turn / peers;
    if (index >= here.pieces_in(part(peer).size)) return;
    send(steps, part(peer).piece(index, here.piece_bytes), peer);
  };
  look_ahead(round * peers, (round + 1) * peers, here.pieces_in_flight, give,
             [&](size_t turn) { take(here.before(1 + turn % peers)); });
}

// `part(owner)` is what this rank adds to that rank's result.
template <typename Part>
void reduce_in_turns(Part part, Span result, Position here, size_t round, Steps& steps) {
  const bool has_piece = round < here.pieces_in(result.size);
  const auto await = [&](int peer) {
    if (has_piece) steps.push_back({Step::kAwait, peer});
  };
  take_turns(part, await, here, round, steps);
  if (!has_piece) return;
  steps.push_back({Step::kReduce, 0, part(here.rank).piece(round, here.piece_bytes),
                   result.piece(round, here.piece_bytes)});
}

// Takes every rank's part to all others. The machines' leaders pass each piece on round a *ring*,
// and hand it to their own machines' ranks, so it enters a machine once.
//
// A machine's *items* are the first piece of each of its ranks, then the second, and so on. Some
// are missing, so that all machines count alike. Cables also lead the other way round, and every
// second item then takes that.
template <typename Destination>
class Ring {
 public:
  // `destination(owner)` is where that rank's part goes.
  Ring(const Call& call, Span own, Destination destination, Position here, Steps& steps)
      : call_(call),
        own_(own),
        destination_(destination),
        here_(here),
        steps_(steps),
        home_(here.machine_map.machine_of(here.rank)) {}

  // Returns whether another round follows, if the longest part has so many `pieces`.
  bool describe(size_t round, size_t pieces) {
    const size_t first = round * here_.pieces_in_flight, end = first + here_.pieces_in_flight;
    if (round == 0 && !leads()) hand_in(0);
    for (size_t item = 0; round == 0 && item < end; ++item) launch(item);
    const int machines = here_.machine_map.machines();
    for (int distance = 1; distance < machines; ++distance) {
      const bool ends_here = distance + 1 == machines;
      for (size_t item = first; item < end; ++item) {
        const int way = way_of(item);
        if (const auto found =
                find(here_.machine_map.machine_of(here_.rank, -way * distance), item)) {
          receive(steps_, found->piece, leads() ? leader(-way) : leader(0));
          if (leads()) pass_on(found->owner, ends_here ? 0 : way);
        }
        if (ends_here) launch(item + here_.pieces_in_flight);
      }
    }
    return end < pieces * here_.machine_map.most_on_a_machine();
  }

 private:
  struct Item {
    int owner;
    size_t index;
    Span piece;
  };

  int leader(int after) const { return here_.machine_map.machine_of(here_.rank, after)[0]; }
  int way_of(size_t item) const { return here_.goes_both_ways && item % 2 ? -1 : 1; }
  bool leads() const { return home_[0] == here_.rank; }

  std::optional<Item> find(const std::vector<int>& machine, size_t item) const {
    const size_t lanes = here_.machine_map.most_on_a_machine(), index = item / lanes;
    if (item % lanes >= machine.size()) return std::nullopt;
    const int owner = machine[item % lanes];
    if (index >= here_.pieces_in(destination_(owner).size)) return std::nullopt;
    return Item{owner, index, destination_(owner).piece(index, here_.piece_bytes)};
  }

  // Sets one of this machine's own items on its way.
  void launch(size_t item) {
    const auto found = find(home_, item);
    if (!found) return;
    if (found->owner != here_.rank) {
      receive(steps_, found->piece, leads() ? found->owner : leader(0));
    } else if (leads()) {
      load_own(found->index);
    } else {
      hand_in(found->index + 1);  // One ahead, so that the leader need not wait for it.
    }
    if (leads()) pass_on(found->owner, way_of(item));
  }

  void hand_in(size_t index) {
    if (index >= here_.pieces_in(own_.size)) return;
    load_own(index);
    steps_.push_back({Step::kSend, leader(0)});
  }

  void load_own(size_t index) {
    const Span piece = own_.piece(index, here_.piece_bytes);
    round_result(call_, here_, piece, steps_);
    steps_.push_back({Step::kLoad, 0, piece});
  }

  // With a `way` of zero, it stays on this machine.
  void pass_on(int owner, int way) {
    if (way) steps_.push_back({Step::kSend, leader(way)});
    for (const int rank : home_) {
      if (rank != here_.rank && rank != owner) steps_.push_back({Step::kSend, rank});
    }
  }

  const Call& call_;
  const Span own_;
  const Destination destination_;
  const Position here_;
  Steps& steps_;
  const std::vector<int>& home_;
};

}  // namespace

// It sends the same messages as exchange(), so the ranks of one call may differ in which they use.
bool exchange_pairwise(const Call& call, Position here, size_t round, Steps& steps) {
  const auto take = [&](int peer) {
    if (round >= here.pieces_in(call.outputs[peer].size)) return;
    receive(steps, call.outputs[peer].piece(round, here.piece_bytes), peer);
  };
  take_turns([&](int peer) { return call.inputs[peer]; }, take, here, round, steps);
  steps.push_back({Step::kCopy, 0, call.inputs[here.rank].piece(round, here.piece_bytes),
                   call.outputs[here.rank].piece(round, here.piece_bytes)});
  return round + 1 < std::max(most_pieces(call.inputs, here), most_pieces(call.outputs, here));
}

bool reduce_scatter_pairwise(const Call& call, Position here, size_t round, Steps& steps) {
  if (round == 0) call_the_roll(here, steps);
  reduce_in_turns([&](int owner) { return call.inputs[owner]; }, call.output, here, round, steps);
  return round + 1 < most_pieces(call.inputs, here);
}

// The root asks for each piece with an empty message, unless that is all of a rank's part.
bool gather_in_turns(const Call& call, Position here, size_t round, Steps& steps) {
  const int root = call.signature.root;
  if (here.rank != root) {
    const size_t pieces = here.pieces_in(call.inputs[root].size);
    if (pieces > 1) receive(steps, {}, root);
    send(steps, call.inputs[root].piece(round, here.piece_bytes), root);
    return round + 1 < pieces;
  }
  const size_t peers = here.size - 1;
  const auto ask = [&](size_t turn) {
    const int peer = here.after(1 + turn % peers);
    const size_t pieces = here.pieces_in(call.outputs[peer].size);
    if (pieces > 1 && turn / peers < pieces) send(steps, {}, peer);
  };
  look_ahead(round * peers, (round + 1) * peers, kLeastPiecesInFlight, ask, [&](size_t turn) {
    const int peer = here.after(1 + turn % peers);
    if (round < here.pieces_in(call.outputs[peer].size))
      receive(steps, call.outputs[peer].piece(round, here.piece_bytes), peer);
  });
  steps.push_back({Step::kCopy, 0, call.inputs[root].piece(round, here.piece_bytes),
                   call.outputs[root].piece(round, here.piece_bytes)});
  return round + 1 < most_pieces(call.outputs, here);
}

// Only the root has room for results. So each round reduces one piece of every share, and the root
// then asks for those in turn.
bool reduce_pairwise(const Call& call, Position here, size_t round, Steps& steps) {
  if (round == 0) call_the_roll(here, steps);
  const size_t share_bytes = bytes_of_share(call, here.size);
  const auto piece_of = [&](Span whole, int owner) {
    return whole.piece(owner, share_bytes).piece(round, here.piece_bytes);
  };
  const auto part = [&](int owner) { return piece_of(call.input, owner); };
  reduce_in_turns(part, piece_of(call.output, here.rank), here, 0, steps);

  const int root = call.signature.root;
  if (here.rank == root) {
    const auto ask = [&](int turn) {
      if (turn < here.size - 1) send(steps, {}, here.after(1 + turn));
    };
    look_ahead(0, here.size - 1, kLeastPiecesInFlight, ask, [&](int turn) {
      receive(steps, piece_of(call.output, here.after(1 + turn)), here.after(1 + turn));
    });
  } else {
    // Receiving the request first would replace the current piece.
    steps.push_back({Step::kAwait, root});
    steps.push_back({Step::kSend, root});
    receive(steps, {}, root);
  }
  return round + 1 < here.pieces_in(share_bytes);
}

bool all_gather_by_ring(const Call& call, Position here, size_t round, Steps& steps) {
  if (round == 0) call_the_roll(here, steps);
  const Span own = call.inputs[here.rank];
  Ring ring(call, own, [&](int owner) { return call.outputs[owner]; }, here, steps);
  const bool has_more = ring.describe(round, most_pieces(call.outputs, here));
  // A little in each round, so that the link does not run dry meanwhile.
  const size_t bytes = here.pieces_in_flight * here.piece_bytes;
  steps.push_back(
      {Step::kCopy, 0, own.piece(round, bytes), call.outputs[here.rank].piece(round, bytes)});
  return has_more;
}

// A ring cannot do the first half too, since it would add each share up in a different order.
bool all_reduce_pairwise(const Call& call, Position here, size_t round, Steps& steps) {
  if (round == 0) call_the_roll(here, steps);
  const size_t share_bytes = bytes_of_share(call, here.size);
  const size_t all_pieces = here.pieces_in(share_bytes);
  const size_t most = std::clamp<size_t>(kLongestStripe / here.piece_bytes, 1,
                                         kMostFlightsInStripe * here.pieces_in_flight);
  const size_t pieces = divide_up(all_pieces, divide_up(all_pieces, most));
  const size_t rounds =
      pieces + divide_up(pieces * here.machine_map.most_on_a_machine(), here.pieces_in_flight);
  const size_t stripe = round / rounds, turn = round % rounds;
  const auto stripe_of = [&](Span whole, int owner) {
    return whole.piece(owner, share_bytes).piece(stripe, pieces * here.piece_bytes);
  };
  const auto part = [&](int owner) { return stripe_of(call.input, owner); };
  const auto destination = [&](int owner) { return stripe_of(call.output, owner); };
  if (turn < pieces) {
    reduce_in_turns(part, destination(here.rank), here, turn, steps);
    return true;
  }
  const bool has_more =
      Ring(call, destination(here.rank), destination, here, steps).describe(turn - pieces, pieces);
  return has_more || (stripe + 1) * pieces < all_pieces;
}

}  // namespace pytorch_mpi::algorithms
