// Which copies take a call's spans between a device and a *window* of pinned host memory.
//
// Algorithms are pure, so all their steps are known beforehand. Consecutive pieces are joined into
// *blocks*, each of which is one copy and has a *slot* of the window for as long as it is needed.
// Time is counted in *uses*, which are the steps that read or write a span.
#pragma once

#include <array>
#include <map>

#include "core/schedules/schedule.hpp"

namespace pytorch_mpi {

// A plan needs more only if that many pieces are in use at once.
constexpr size_t kWindowBytes = 32 << 20;

struct CopyPlan {
  struct Copy {
    Span on_device;
    size_t offset;  // In the window.
    size_t after;   // It may start once the host has made so many uses.
  };
  // Where the host finds one span of a step, once so many copies have finished.
  struct WindowAccess {
    size_t offset;
    size_t downloads;
    size_t uploads;
  };
  // A message that is copied as it is, and so may be received straight into the window.
  struct Arrival {
    size_t access;
    size_t bytes;
    size_t after;  // The host has left its slot once it has made so many uses.
  };

  // Each in the order in which they run, and in which `after` never falls.
  std::vector<Copy> downloads;
  std::vector<Copy> uploads;
  std::vector<WindowAccess> accesses;
  // By peer, and by the message's number among that peer's.
  std::map<std::pair<int, size_t>, Arrival> arrivals;
  // Whether each block keeps its slot until the transport has sent its pieces from there.
  bool sends_in_place = false;
  // This rank's own part stays on the device.
  Span own_input;
  Span own_output;
  size_t uses = 0;
  size_t upload_bytes = 0;  // The uploads' slots come first in the window.
  size_t window_bytes = 0;
};

// The spans of a step, in the order of their accesses. Those that are empty have none.
inline std::array<Span*, 3> spans_of(algorithms::Step& step) {
  return {&step.input, &step.refill, &step.output};
}

// With `most_unsent` messages to a peer, it sends in place. That needs more slots, and is given up
// if the window has too few.
CopyPlan plan_copies(const Call& call, const Schedule& schedule, int rank, size_t window_bytes,
                     size_t most_unsent = 0);

}  // namespace pytorch_mpi
