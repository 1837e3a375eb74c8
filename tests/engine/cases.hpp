// Calls with known inputs, and the outputs that they must give.
#pragma once

#include <doctest/doctest.h>

#include <list>
#include <random>

#include "core/algorithms/algorithms.hpp"
#include "core/schedules/topology.hpp"
#include "device.hpp"

namespace pytorch_mpi::tests {

using Word = uint32_t;
using Words = std::vector<Word>;

struct Subject {
  const char* name;
  CallKind kind;
  algorithms::Algorithm* algorithm;
  bool is_uneven = false;
};

inline bool exchange_either_way(const Call& call, algorithms::Position here, size_t round,
                                algorithms::Steps& steps) {
  return (here.rank % 3 ? algorithms::exchange_pairwise : algorithms::exchange)(call, here, round,
                                                                                steps);
}

inline std::vector<Subject> subjects_for(int size) {
  using namespace algorithms;
  std::vector<Subject> subjects = {
      {"barrier", CallKind::kBarrier, exchange},
      {"all_gather", CallKind::kAllGather, exchange},
      {"gather", CallKind::kGather, exchange},
      {"scatter", CallKind::kScatter, exchange},
      {"all_to_all", CallKind::kAllToAll, exchange},
      {"broadcast by tree", CallKind::kBroadcast, broadcast_by_tree},
      {"broadcast by chain", CallKind::kBroadcast, broadcast_by_chain},
      {"all_reduce in one step", CallKind::kAllReduce, reduce_in_one_step},
      {"all_reduce in two steps", CallKind::kAllReduce, reduce_in_two_steps},
      {"reduce in one step", CallKind::kReduce, reduce_in_one_step},
      {"reduce in two steps", CallKind::kReduce, reduce_in_two_steps},
      {"reduce_scatter", CallKind::kReduceScatter, reduce_in_one_step},
      {"all_to_all pairwise", CallKind::kAllToAll, exchange_pairwise},
      {"reduce_scatter pairwise", CallKind::kReduceScatter, reduce_scatter_pairwise},
      {"all_gather by ring", CallKind::kAllGather, all_gather_by_ring},
      {"uneven reduce_scatter pairwise", CallKind::kReduceScatter, reduce_scatter_pairwise, true},
      {"uneven all_gather by ring", CallKind::kAllGather, all_gather_by_ring, true},
      {"all_to_all either way", CallKind::kAllToAll, exchange_either_way},
      {"all_reduce pairwise", CallKind::kAllReduce, all_reduce_pairwise},
      {"all_reduce by chain", CallKind::kAllReduce, all_reduce_by_chain},
      {"all_reduce by doubling", CallKind::kAllReduce, reduce_by_doubling},
      {"barrier by doubling", CallKind::kBarrier, reduce_by_doubling},
      {"gather in turns", CallKind::kGather, gather_in_turns},
      {"reduce pairwise", CallKind::kReduce, reduce_pairwise}};
  if (size == 1) {
    for (Subject& subject : subjects) subject.algorithm = alone;
  } else if (size == 2) {
    subjects.push_back({"all_reduce by trading", CallKind::kAllReduce, trade_in_pair});
    subjects.push_back({"all_gather by trading", CallKind::kAllGather, trade_in_pair});
    subjects.push_back({"all_to_all by trading", CallKind::kAllToAll, trade_in_pair});
  }
  return subjects;
}

// Any other order of the sources gives another result.
inline Word combine(Word so_far, Word next) {
  return so_far * 31 + next;
}

inline void combine_all(std::byte* result, const std::byte* const* sources, int count,
                        size_t elements) {
  for (size_t i = 0; i < elements; ++i) {
    Word total = 0;
    for (int source = 0; source < count; ++source) {
      total = combine(total, reinterpret_cast<const Word*>(sources[source])[i]);
    }
    reinterpret_cast<Word*>(result)[i] = total;
  }
}

constexpr Kernel kCombine{combine_all, sizeof(Word), true, true};

inline MachineMap in_blocks(int size, int per_machine) {
  std::vector<int> machines(size);
  for (int rank = 0; rank < size; ++rank) machines[rank] = rank / per_machine;
  return MachineMap(machines);
}

inline MachineMap dealt_round(int size, int machines) {
  std::vector<int> names(size);
  for (int rank = 0; rank < size; ++rank) names[rank] = rank % machines;
  return MachineMap(names);
}

// On two machines or more, if there are as many ranks.
inline MachineMap any_layout(int size, std::minstd_rand& random) {
  if (size == 1 || random() % 3 == 0) return in_blocks(size, 1);
  const int machines = 2 + random() % (size - 1);
  std::vector<int> names(size);
  for (int rank = 0; rank < size; ++rank)
    names[rank] = rank < machines ? rank : random() % machines;
  random() % 2 ? std::sort(names.begin(), names.end())
               : std::shuffle(names.begin(), names.end(), random);
  return MachineMap(names);
}

// With a codec that is about as fast as on an x86 core.
inline Speeds linked_at(double rate, double delay = 0) {
  return {rate, delay, 1, 1e9};
}

inline Topology in_lockstep() {
  return {in_blocks(2, 1), false, kLargestPieceInLockstep, {3e9, 0, 1, 1e9, true}};
}

// What all ranks have in common.
struct Case {
  Subject subject;
  int size;
  size_t length;  // In words. An all-to-all's parts are up to this long.
  int root = 0;
  size_t piece_bytes = 32;
  std::shared_ptr<const MachineMap> machine_map = std::make_shared<MachineMap>(in_blocks(size, 1));
  Codec codec = Codec::kNone;
  Word stride = 40503;  // From one value to the next. With a short one, they compress.
  size_t pieces_in_flight = algorithms::kLeastPiecesInFlight;
  bool goes_both_ways = false;

  Case on(MachineMap other) const {
    Case moved = *this;
    moved.machine_map = std::make_shared<MachineMap>(std::move(other));
    return moved;
  }

  std::string text() const {
    std::string leaders;
    for (int rank = 0; rank < size; ++rank)
      leaders += " " + std::to_string(machine_map->machine_of(rank)[0]);
    return std::string(subject.name) + " of " + std::to_string(length) + " words with root " +
           std::to_string(root) + " and " + std::to_string(pieces_in_flight) + " in flight" +
           (goes_both_ways ? " both ways" : "") + " on ranks led by" + leaders;
  }
};

// One rank's call. Each span is an allocation of its own, which AddressSanitizer guards.
class Part {
 public:
  Part(const Case& test, int rank, DeviceMemory* device = nullptr) : test_(test) {
    const CallKind kind = test.subject.kind;
    call.device = device;
    call.word_bytes = sizeof(Word);
    call.signature = {kind, 0};
    if (kind == CallKind::kBroadcast || kind == CallKind::kGather || kind == CallKind::kScatter ||
        kind == CallKind::kReduce) {
      call.signature.root = test.root;
    }
    if (kind == CallKind::kBroadcast) {
      call.input = call.output = output(values(test.root, 0), values(rank, 0));
    } else if (kind == CallKind::kAllReduce || kind == CallKind::kReduce) {
      reduce_by(kind == CallKind::kAllReduce || rank == test.root, rank);
    } else if (kind == CallKind::kReduceScatter) {
      call.kernel = kCombine;
      for (int peer = 0; peer < test.size; ++peer)
        call.inputs.push_back(input(values(rank, peer, thirds_of(peer))));
      call.output = output(total_for(rank));
    } else {
      for (int peer = 0; peer < test.size; ++peer) {
        const bool is_same_again = kind == CallKind::kAllGather && peer > 0;
        call.inputs.push_back(is_same_again ? call.inputs[0] : input(moved(rank, peer)));
        call.outputs.push_back(output(moved(peer, rank)));
      }
    }
  }

  // Inputs must be as they were, too.
  bool is_right() const {
    return std::all_of(tensors_.begin(), tensors_.end(),
                       [](const Tensor& tensor) { return tensor.words == tensor.expected; });
  }

  Call call;

 private:
  struct Tensor {
    Words words;
    Words expected;
  };

  Word value(int from, int to, size_t index) const {
    return (from * 1009 + to + 1) * 2654435761u + index * test_.stride;
  }
  Words values(int from, int to, size_t thirds = 3) const {
    Words words(test_.length * thirds / 3);
    for (size_t i = 0; i < words.size(); ++i) words[i] = value(from, to, i);
    return words;
  }
  size_t thirds_of(int owner) const { return test_.subject.is_uneven ? (owner + 2) % 4 : 3; }
  Words total_for(int to) const {
    Words words(test_.length * thirds_of(to) / 3);
    for (size_t i = 0; i < words.size(); ++i) {
      for (int from = 0; from < test_.size; ++from)
        words[i] = combine(words[i], value(from, to, i));
    }
    return words;
  }
  Words moved(int from, int to) const {
    switch (test_.subject.kind) {
      case CallKind::kAllGather:
        return values(from, 0, thirds_of(from));
      case CallKind::kGather:
        return to == test_.root ? values(from, to) : Words{};
      case CallKind::kScatter:
        return from == test_.root ? values(from, to) : Words{};
      case CallKind::kAllToAll:
        // Two ranks send each other equal amounts, and keep more.
        return values(from, to, (3 + 2 * (from + to) + from / 2) % 4);
      default:
        return {};
    }
  }
  void reduce_by(bool wants_result, int rank) {
    call.kernel = kCombine;
    call.input = wants_result ? output(total_for(0), values(rank, 0)) : input(values(rank, 0));
    if (wants_result) call.output = call.input;
  }

  Span input(const Words& words) { return output(words, words); }
  Span output(const Words& expected) { return output(expected, Words(expected.size(), 0xdead)); }
  Span output(const Words& expected, const Words& at_first) {
    if (expected.empty()) return {};
    Tensor& tensor = tensors_.emplace_back(Tensor{at_first, expected});
    for (size_t i = 0; call.device && i < expected.size(); ++i) {
      constexpr Word kMask = 0x01010101 * static_cast<Word>(LateDevice::kMask);
      tensor.words[i] ^= kMask;
      tensor.expected[i] ^= kMask;
    }
    return {reinterpret_cast<std::byte*>(tensor.words.data()), expected.size() * sizeof(Word)};
  }

  const Case test_;
  std::list<Tensor> tensors_;
};

}  // namespace pytorch_mpi::tests
