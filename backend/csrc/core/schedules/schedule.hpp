// The one place that decides which algorithm runs, and with which codec.
#pragma once

#include "core/algorithms/algorithms.hpp"
#include "core/schedules/topology.hpp"

namespace pytorch_mpi {

struct Schedule {
  algorithms::Algorithm* algorithm;
  // The same for any number of machines. It never cuts an element.
  size_t piece_bytes;
  const MachineMap* machine_map;
  // For the pieces that leave a machine. Ranks may differ in it only if none of theirs is lossy.
  Codec codec = Codec::kNone;
  size_t pieces_in_flight = algorithms::kLeastPiecesInFlight;
  bool goes_both_ways = false;

  // Appends this rank's steps of a round, and returns whether another round follows.
  bool describe(const Call& call, int rank, size_t round, algorithms::Steps& steps) const;
  const char* name() const;
};

// It reads only what the ranks must agree on, so not where their tensors live.
Schedule choose(const Call& call, int rank, const Topology& topology);
// How many of a paced algorithm's pieces it takes to keep these links full. It takes more if the
// lossless codec shrinks them.
size_t pieces_in_flight(const Topology& topology, bool counts_on_shrinking = true);
// For a call or a send that must arrive exactly, and has so many bytes in all.
Codec choose_exact_codec(size_t bytes, const Topology& topology);

}  // namespace pytorch_mpi
