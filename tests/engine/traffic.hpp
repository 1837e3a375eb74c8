// Reads the steps of the chosen algorithms without taking them, so tensors can have their real
// sizes.
#pragma once

#include "cases.hpp"
#include "core/schedules/schedule.hpp"

namespace pytorch_mpi::tests {

using algorithms::Step;

constexpr double kGigabit = 118e6;

inline bool sends(const Step& step) {
  return step.kind == Step::kSend || step.kind == Step::kLend;
}

inline Call call_of(CallKind kind, int size, size_t bytes, bool can_fold = true) {
  const Span whole{nullptr, bytes};
  Call call{{kind, 0}};
  call.kernel = kCombine;
  call.kernel.can_fold = can_fold;
  if (kind == CallKind::kAllReduce || kind == CallKind::kReduce || kind == CallKind::kBroadcast) {
    call.input = call.output = whole;
    if (kind != CallKind::kAllReduce) call.signature.root = size / 2 + 1;
    return call;
  }
  call.inputs = split_evenly(whole, size);
  if (kind == CallKind::kReduceScatter) {
    call.output = call.inputs[0];
  } else {
    call.outputs = call.inputs;
  }
  return call;
}

template <typename Visit>
void for_each_step(const Call& call, const Topology& topology, int rank, Visit visit) {
  const Schedule schedule = choose(call, rank, topology);
  algorithms::Steps steps;
  size_t current = 0;
  for (size_t round = 0, more = true; more; ++round, steps.clear()) {
    more = schedule.describe(call, rank, round, steps);
    for (const Step& step : steps) {
      if (step.kind == Step::kReceive) current = step.output.size;
      if (step.kind == Step::kLoad || step.kind == Step::kReduce || step.kind == Step::kFold) {
        current = step.input.size;
      }
      visit(step, current);
    }
  }
}

}  // namespace pytorch_mpi::tests
