// Requests on a GPU, for which the host waits or a stream does.
#include "communicators.hpp"
#include "core/executor/queued_copies.hpp"

namespace pytorch_mpi::tests {
namespace {

// One rank's program. Its kernels run on the main stream.
class GpuProgram {
 public:
  GpuProgram(Communicators& group, int rank, unsigned seed)
      : gpu(seed), group_(group), rank_(rank) {}
  ~GpuProgram() { synchronize(); }

  // Its input is wrong until a kernel has run.
  Part& late_part(const Case& test) {
    Part& part = parts_.emplace_back(test, rank_, &gpu);
    const Span input = part.call.input;
    const auto flip = [input] {
      for (size_t i = 0; i < input.size; ++i) input.data[i] = ~input.data[i];
    };
    flip();
    gpu.queue(DeviceMemory::kMain, flip);
    return part;
  }

  Requested post_for_host(Part& part, Clock::duration timeout = kPatience) {
    return group_[rank_].post(collective(part.call, {++calls_}, timeout),
                              {gpu.record(DeviceMemory::kMain)});
  }

  Requested post_for_stream(Part& part, Clock::duration timeout = kPatience) {
    Call& call = part.call;
    CopyPlan plan =
        plan_copies(call, choose(call, rank_, group_.channels[rank_]->topology), rank_, 2048);
    const auto window = gpu.window(plan.window_bytes);
    const auto copies = std::make_shared<QueuedCopies>(std::move(plan), window, counters_);
    call.device = nullptr;
    call.copies = copies.get();
    Collective pinned = collective(call, {++calls_}, timeout);
    pinned.is_pinned = true;
    const auto release = [copies](const Request& ended) {
      copies->release(ended.error() != nullptr);
    };
    const Requested request = in_background(group_[rank_].post(std::move(pinned), {{}, release}));
    copies->queue(gpu);
    return request;
  }

  void synchronize() { wait_until(gpu.record(DeviceMemory::kMain)); }

  ThreadedGpu gpu;

 private:
  Communicators& group_;
  const int rank_;
  uint64_t calls_ = 0;
  std::deque<Part> parts_;
  const std::shared_ptr<Counters> counters_{
      new Counters{gpu.allocate_pinned(sizeof(Counters::Pinned))}};
};

}  // namespace

TEST_CASE("collectives on a GPU are right in both wait modes, also where ranks differ in it") {
  for (unsigned seed = 1; seed <= 8; ++seed) {
    const int size = 3;
    Communicators group(size, seed);
    side_by_side(size, [&](int rank) {
      const bool stream_waits = seed >> rank & 1;
      std::minstd_rand shared(seed), own(1000 * seed + rank);
      GpuProgram program(group, rank, own());
      std::vector<Requested> requests;
      for (int call = 0; call < 6; ++call) {
        Case test = all_reduce(size, 1 + shared() % 400);
        if (shared() % 3 == 0) test.subject.kind = CallKind::kBroadcast;
        Part& part = program.late_part(test);
        requests.push_back(stream_waits ? program.post_for_stream(part)
                                        : program.post_for_host(part));
        if (!stream_waits)
          (own() % 2 ? outcome : outcome_unattended)(in_background(requests.back()));
        // The next kernel must find the result.
        program.gpu.queue(DeviceMemory::kMain, [&part] { CHECK(part.is_right()); });
        dawdle(own);
      }
      for (const Requested& request : requests) CHECK(outcome_unattended(request) == "");
      if (stream_waits) CHECK(program.gpu.calls_by_other_threads == 0);
    });
  }
}

TEST_CASE("a failure releases a stream that waits, with set bits for what never came") {
  Communicators group(2);
  GpuProgram program(group, 0, 1);
  Part& part = program.late_part(all_reduce(2, 300));
  const Requested request = program.post_for_stream(part, 10 * kShort);
  program.synchronize();
  CHECK(starts_with(outcome(request), "timed out after 0.3 s waiting for"));
  const Span result = part.call.output;
  CHECK(size_t(std::count(result.data, result.data + result.size, ~LateDevice::kMask)) ==
        result.size);
}

TEST_CASE("a GPU that is stuck times out in both wait modes") {
  for (const bool stream_waits : {false, true}) {
    Communicators group(2);
    Counter may_go_on{0};
    GpuProgram program(group, 0, 1);
    program.gpu.queue_wait(DeviceMemory::kMain, may_go_on, 1);
    Part& part = program.late_part(all_reduce(2, 3));
    const Requested request =
        stream_waits ? program.post_for_stream(part, kShort) : program.post_for_host(part, kShort);
    CHECK(starts_with(outcome(request), "timed out after 0.03 s waiting for this rank's device"));
    may_go_on = 1;
  }
}

TEST_CASE("a send and a receive start at a stream's counter, and a stream waits for their end") {
  for (unsigned seed = 1; seed <= 10; ++seed) {
    Communicators group(2, seed);
    side_by_side(2, [&](int rank) {
      Words mirror(100);
      Counter is_downloaded{0}, has_ended{0};
      ThreadedGpu gpu(1000 * seed + rank);
      gpu.queue(DeviceMemory::kMain, [&] { std::fill(mirror.begin(), mirror.end(), seed + rank); });
      gpu.queue_write(DeviceMemory::kMain, is_downloaded, 1);
      const Requested request = group[rank].post(
          point_to_point(rank == 0, 1 - rank, 0, mirror, kPatience),
          {[&] { return is_downloaded != 0; }, [&](const Request&) { has_ended = 1; }});
      request->wait_in_background();
      gpu.queue_wait(DeviceMemory::kMain, has_ended, 1);
      gpu.queue(DeviceMemory::kMain, [&] { CHECK(mirror == Words(100, seed)); });
      CHECK(outcome_unattended(request) == "");
    });
  }
}

}  // namespace pytorch_mpi::tests
