// The one place that decides which algorithm runs.
#pragma once

#include "algorithms/algorithms.hpp"
#include "choice/topology.hpp"

namespace pytorch_mpi {

struct Choice {
  algorithms::Algorithm* algorithm;
  // The same for any number of machines. It never cuts an element.
  size_t piece_bytes;
  const Layout* layout;

  const char* name() const;
};

// It reads only what the ranks must agree on, so not where their tensors live.
Choice choose(const Call& call, int rank, const Topology& topology);

}  // namespace pytorch_mpi
