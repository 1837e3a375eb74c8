// Collectives whose pieces travel as frames.
#include "floats.hpp"
#include "job.hpp"

namespace pytorch_mpi::tests {
namespace {

size_t bytes_between(Job& job, const MachineMap& machine_map, bool are_apart) {
  size_t bytes = 0;
  for (int from = 0; from < machine_map.size(); ++from) {
    for (int to = 0; to < machine_map.size(); ++to)
      bytes += machine_map.are_apart(from, to) == are_apart ? job.network.link(from, to).bytes : 0;
  }
  return bytes;
}

}  // namespace

TEST_CASE("every algorithm is right with lossless frames, which only leave a machine") {
  for (const int size : {2, 3, 5}) {
    std::minstd_rand random(size);
    for (const Subject& subject : subjects_for(size)) {
      if (subject.kind == CallKind::kBarrier) continue;
      Case test = Case{subject, size, 700u * size, static_cast<int>(random() % size), 2048}.on(
          any_layout(size, random));
      size_t apart[2], within[2];
      for (const bool is_coded : {false, true}) {
        Job job(size, Path::kNetwork, size);
        test.codec = is_coded ? Codec::kLossless : Codec::kNone;
        test.stride = 3;
        for (Rank& rank : job.ranks) rank.start(test, kPatience, random() % 3 == 0);
        job.take_turns();
        REQUIRE_MESSAGE(job.is_right(), test.text());
        apart[is_coded] = bytes_between(job, *test.machine_map, true);
        within[is_coded] = bytes_between(job, *test.machine_map, false);
      }
      CHECK_MESSAGE(apart[true] <= 0.9 * apart[false], test.text());
      CHECK_MESSAGE(within[true] == within[false], test.text());
    }
  }
}

TEST_CASE("a lossy all-reduce gives every rank the same bits, near the sum") {
  std::vector<Topology> topologies{in_lockstep()};
  for (const MachineMap& machine_map :
       {in_blocks(2, 1), in_blocks(3, 1), in_blocks(5, 2), dealt_round(4, 2)})
    topologies.push_back({machine_map, false, 8 << 10, linked_at(1e8)});
  for (Topology& topology : topologies) {
    const MachineMap& machine_map = topology.machine_map;
    for (const auto& [setting, bound, shrinkage] :
         {std::tuple(Compression::kBfloat16, 0.004, 2.0), {Compression::kInt8, 0.016, 3.5}}) {
      constexpr size_t kLength = (64 << 10) + 7, kInfinite = 40000;
      const int size = machine_map.size();
      topology.compression = setting;
      Job job(size, Path::kNetwork, size);
      std::mt19937 random(size);
      std::vector<Floats> tensors(size);
      std::vector<Call> calls(size);
      Floats sum(kLength);
      for (int rank = 0; rank < size; ++rank) {
        tensors[rank] = normal_floats(kLength, random);
        if (rank == 1) tensors[rank][kInfinite] = -INFINITY;
        for (size_t i = 0; i < kLength; ++i) sum[i] += tensors[rank][i];
        const Span data = span_of(tensors[rank]);
        calls[rank] = {{CallKind::kAllReduce, 0}, data, data, {}, {}, kSum, nullptr, sizeof(float)};
        job.ranks[rank].executor.start(calls[rank], choose(calls[rank], rank, topology), kPatience);
      }
      job.take_turns();

      for (int rank = 0; rank < size; ++rank) {
        REQUIRE(job.ranks[rank].executor.is_finished());
        CHECK(have_same_bits(tensors[rank], tensors[0]));
      }
      CHECK(tensors[0][kInfinite] == -INFINITY);
      double squares = 0;
      for (size_t i = 0; i < kLength; ++i)
        squares += i == kInfinite ? 0 : std::pow(tensors[0][i] - sum[i], 2);
      const double error = std::sqrt(squares / kLength / size);
      CHECK((bound / 8 < error && error < bound));
      // The piece that holds the infinity loses nothing, and in lockstep it is half of the tensor.
      if (machine_map.most_on_a_machine() == 1 && !topology.speeds.outruns_cores)
        CHECK(bytes_between(job, machine_map, true) < 2 * (size - 1) * 4 * kLength / shrinkage);
    }
  }
}

TEST_CASE("a lossy sum overflows just where an exact one does, on the host or a device") {
  constexpr size_t kLength = 64 << 10;
  int overflows = 0, lossy_results = 0;
  for (unsigned seed = 0; seed < 24; ++seed) {
    INFO("seed ", seed);
    std::mt19937 random(seed);
    const int size = 2 + seed % 3;
    const Compression setting = seed % 2 ? Compression::kInt8 : Compression::kBfloat16;
    const Topology topology{in_blocks(size, 1 + (seed % 6 == 5)), false, 8 << 10, linked_at(1e8),
                            setting};
    // Every fourth sum is safe. The others lie within one rounding of the largest value.
    const bool is_safe = seed % 8 < 2;
    const double total =
        FLT_MAX * (is_safe ? 0.9 : std::uniform_real_distribution(0.999, 1.001)(random));
    const size_t place = random() % kLength;
    const double first_share = std::uniform_real_distribution(0.1, 0.99)(random);

    Job job(size, Path::kNetwork, seed + 1);
    std::vector<Floats> tensors(size);
    std::vector<Call> calls(size);
    const auto toggle_mask = [&](int rank) {
      const Span data = span_of(tensors[rank]);
      for (size_t i = 0; calls[rank].device && i < data.size; ++i)
        data.data[i] ^= LateDevice::kMask;
    };
    Floats sum(kLength);
    for (int rank = 0; rank < size; ++rank) {
      tensors[rank] = normal_floats(kLength, random);
      tensors[rank][place] = total * (rank ? (1 - first_share) / (size - 1) : first_share);
      for (size_t i = 0; i < kLength; ++i) sum[i] += tensors[rank][i];
      const Span data = span_of(tensors[rank]);
      DeviceMemory* device = random() % 2 ? &job.ranks[rank].device : nullptr;
      calls[rank] = {{CallKind::kAllReduce, 0}, data, data, {}, {}, kSum, device, sizeof(float)};
      toggle_mask(rank);
      job.ranks[rank].executor.start(calls[rank], choose(calls[rank], rank, topology), kPatience);
    }
    job.take_turns();

    for (int rank = 0; rank < size; ++rank) {
      REQUIRE(job.ranks[rank].executor.is_finished());
      toggle_mask(rank);
      CHECK(have_same_bits(tensors[rank], tensors[0]));
    }
    CHECK(std::isinf(tensors[0][place]) == std::isinf(sum[place]));
    overflows += std::isinf(sum[place]);
    lossy_results += !have_same_bits(tensors[0], sum);
  }
  CHECK((3 < overflows && overflows < 15));
  CHECK(lossy_results == 6);
}

TEST_CASE("a frame that is damaged on its way fails the call, and names its sender") {
  for (const int subject : {1, 7}) {
    for (const size_t place : {0, 30}) {
      Job job(2, Path::kNetwork, 1);
      Case test{subjects_for(2)[subject], 2, 512, 0, 2048};
      test.codec = Codec::kLossless;
      test.stride = 3;
      for (Rank& rank : job.ranks) rank.start(test, kPatience);
      while (job.ranks[1].executor.step()) {
      }
      Packet& packet = job.network.link(1, 0).packets.front();
      REQUIRE(packet.header.is_frame != 0);
      packet.apart.data[place] ^= std::byte{4};
      CHECK(job.ranks[0].finish().find("compressed data from rank 1 is damaged") == 0);
    }
  }
}

TEST_CASE("the blocks of int8 lie in the same places at any rate of the link") {
  const Span data{nullptr, 8 << 20};
  const Call call{{CallKind::kAllReduce, 0}, data, data, {}, {}, kSum, nullptr, 4};
  for (const int size : {2, 3}) {
    for (double rate = 1e7; rate < 1e10; rate *= 1.37) {
      const Topology topology{in_blocks(size, 1), false, 1 << 19, linked_at(rate),
                              Compression::kInt8};
      CHECK(choose(call, 0, topology).piece_bytes % (32 * sizeof(float)) == 0);
    }
  }
}

TEST_CASE("the codec follows from the setting, the link and the call") {
  const auto codec = [](Compression setting, double rate, size_t bytes, Kernel kernel = kSum,
                        int per_machine = 1) {
    const Span data{nullptr, bytes};
    const Call call{{CallKind::kAllReduce, 0}, data, data, {}, {}, kernel, nullptr, 4};
    return choose(call, 0, {in_blocks(4, per_machine), false, 1 << 19, linked_at(rate), setting})
        .codec;
  };
  constexpr double kSlow = 118e6, kFast = 1180e6;
  CHECK(codec(Compression::kAuto, kSlow, 64 << 10) == Codec::kLossless);
  CHECK(codec(Compression::kAuto, kSlow, 63 << 10) == Codec::kNone);
  CHECK(codec(Compression::kAuto, kFast, 1 << 20) == Codec::kNone);
  CHECK(codec(Compression::kOff, kSlow, 1 << 20) == Codec::kNone);
  CHECK(codec(Compression::kLossless, kFast, 1 << 20) == Codec::kLossless);
  CHECK(codec(Compression::kBfloat16, kFast, 256 << 10) == Codec::kBfloat16);
  CHECK(codec(Compression::kInt8, kFast, 256 << 10) == Codec::kInt8);
  CHECK(codec(Compression::kInt8, kSlow, 255 << 10) == Codec::kLossless);
  CHECK(codec(Compression::kInt8, kSlow, 1 << 20, kCombine) == Codec::kLossless);
  CHECK(codec(Compression::kInt8, 0, 1 << 20, kSum, 4) == Codec::kNone);
}

TEST_CASE("auto compresses only while the codec is well ahead of all links that a machine feeds") {
  const auto compresses = [](double rate, double codec_rate, bool is_cabled = false) {
    const Topology topology{in_blocks(4, 1),    false,    1 << 19, {rate, 0, 1, codec_rate},
                            Compression::kAuto, is_cabled};
    return choose_exact_codec(1 << 20, topology) == Codec::kLossless;
  };
  CHECK(compresses(118e6, 400e6));
  CHECK(!compresses(118e6, 150e6));
  CHECK(!compresses(295e6, 400e6));
  CHECK(compresses(295e6, 1000e6));
  CHECK(!compresses(295e6, 1000e6, true));
}

}  // namespace pytorch_mpi::tests
