// The copies of calls with real sizes. They are only planned, so the tensors need no memory.
#include "cases.hpp"
#include "core/executor/copy_plan.hpp"

namespace pytorch_mpi::tests {
namespace {

constexpr size_t kMebibyte = 1 << 20;

// The outputs lie after the inputs, unless the call is in place.
Call call_on_nothing(CallKind kind, int size, size_t bytes) {
  const Span first{reinterpret_cast<std::byte*>(size_t{1} << 40), bytes};
  const Span second{first.data + bytes, bytes};
  Call call{{kind, 0, Operation::kNone, 1}};
  if (kind == CallKind::kAllReduce || kind == CallKind::kBroadcast) {
    call.input = call.output = first;
  } else if (kind == CallKind::kReduceScatter) {
    call.inputs = split_evenly(first, size);
    call.output = split_evenly(second, size)[0];
  } else {
    call.inputs = split_evenly(first, size);
    if (kind == CallKind::kAllGather) call.inputs = Spans(size, call.inputs[0]);
    call.outputs = split_evenly(second, size);
  }
  if (kind == CallKind::kAllReduce || kind == CallKind::kReduceScatter) call.kernel = kCombine;
  return call;
}

std::vector<Topology> topologies_of(int size) {
  std::vector<Topology> all{
      {in_blocks(size, size), false, 512 << 10},
      {in_blocks(size, 1), false, 512 << 10, {118e6}},
      {in_blocks(size, 1), false, 512 << 10, linked_at(118e6, 1e-3), Compression::kAuto},
      {in_blocks(size, 1), false, 512 << 10, {1e9}},
      {in_blocks(size, 1), false, 512 << 10, linked_at(1e9, 5e-4), Compression::kAuto},
      {in_blocks(size, 1), false, 512 << 10, {1e9}, Compression::kOff, true},
      {in_blocks(size, 1), false, 512 << 10, {25e9}}};
  if (size == 2) all.push_back(in_lockstep());
  return all;
}

size_t bytes_in(const std::vector<CopyPlan::Copy>& copies) {
  size_t bytes = 0;
  for (const CopyPlan::Copy& copy : copies) bytes += copy.on_device.size;
  return bytes;
}

}  // namespace

TEST_CASE("an all-reduce of 25 MiB on three ranks copies each byte once each way, in few copies") {
  const Call call = call_on_nothing(CallKind::kAllReduce, 3, 25 * kMebibyte);
  for (const Topology& topology : topologies_of(3)) {
    for (int rank = 0; rank < 3; ++rank) {
      const CopyPlan plan =
          plan_copies(call, choose(call, rank, topology), rank, kWindowBytes, rank ? 0 : 4);
      CHECK(bytes_in(plan.downloads) == call.input.size);
      CHECK(bytes_in(plan.uploads) == call.input.size);
      CHECK(plan.downloads.size() + plan.uploads.size() <= 64);
    }
  }
}

TEST_CASE("up to 16 ranks stay within the window, and their copies can run as one queue") {
  for (const int size : {2, 3, 8, 16}) {
    for (const CallKind kind : {CallKind::kAllReduce, CallKind::kBroadcast, CallKind::kAllGather,
                                CallKind::kReduceScatter, CallKind::kAllToAll}) {
      const Call call = call_on_nothing(kind, size, 288 * kMebibyte);
      for (const Topology& topology : topologies_of(size)) {
        INFO(name_of(kind), " on ", size, " ranks at ", topology.speeds.rate);
        const CopyPlan plan = plan_copies(call, choose(call, 1, topology), 1, kWindowBytes,
                                          2 * pieces_in_flight(topology));
        CHECK(plan.window_bytes <= kWindowBytes);
        CHECK((plan.sends_in_place || size > 3));
        const auto is_sooner = [](auto& one, auto& other) { return one.after < other.after; };
        CHECK(std::is_sorted(plan.downloads.begin(), plan.downloads.end(), is_sooner));
        CHECK(std::is_sorted(plan.uploads.begin(), plan.uploads.end(), is_sooner));
      }
    }
  }
}

TEST_CASE("no copy spans two tensors that are neighbours") {
  const Call call = call_on_nothing(CallKind::kAllToAll, 4, 4096);
  const Topology topology{in_blocks(4, 4), false, 512 << 10};
  const CopyPlan plan = plan_copies(call, choose(call, 0, topology), 0, kWindowBytes);
  CHECK(plan.downloads.size() == 3);
  CHECK(plan.uploads.size() == 3);
}

}  // namespace pytorch_mpi::tests
