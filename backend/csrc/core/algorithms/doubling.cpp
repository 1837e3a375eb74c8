// A small all-reduce or a barrier among many ranks, with one message for each doubling of the
// distance. The inputs travel, and not partial results, so that every rank adds in rank order.
#include "core/algorithms/algorithms.hpp"

namespace pytorch_mpi::algorithms {

bool reduce_by_doubling(const Call& call, Position here, size_t round, Steps& steps) {
  const int distance = 1 << round;
  if (round == 0) steps.push_back({Step::kLoad, 0, call.input});
  steps.push_back({Step::kSend, here.before(distance)});
  steps.push_back({Step::kAppend, here.after(distance)});
  if (2 * distance < here.size) return true;
  if (call.output.size) steps.push_back({Step::kCombine, 0, {}, call.output});
  return false;
}

}  // namespace pytorch_mpi::algorithms
