// One collective, as the engine sees it.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

#include "core/base/compression.hpp"
#include "core/base/device_memory.hpp"

namespace pytorch_mpi {

constexpr size_t kLargestElement = 16;

// The numbers of these two are part of the wire protocol.
enum class Operation : uint8_t { kNone, kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };
enum class CallKind : uint8_t {
  kBarrier,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kAllReduce,
  kReduce,
  kReduceScatter,
  kSparseAllReduce,
  kDebugComparison,
};

inline const char* name_of(CallKind kind) {
  static constexpr const char* kNames[] = {
      "barrier",        "broadcast",         "all_gather",         "gather",
      "scatter",        "all_to_all",        "all_reduce",         "reduce",
      "reduce_scatter", "sparse all_reduce", "the debugging check"};
  return kNames[static_cast<int>(kind)];
}

// What all ranks must agree on, apart from sizes.
struct Signature {
  static constexpr uint8_t kNoType = 255;
  static constexpr int kNoRoot = -1;

  CallKind kind = CallKind::kBarrier;
  uint8_t type = kNoType;
  Operation operation = Operation::kNone;
  int32_t root = kNoRoot;

  bool operator==(const Signature& other) const {
    return std::tie(kind, type, operation, root) ==
           std::tie(other.kind, other.type, other.operation, other.root);
  }
};

// Who has made a call. Where timing has chosen its position among the calls, ranks must agree on
// that.
struct Origin {
  uint16_t callback = 0;   // Tells futures' callbacks apart. Zero is the program itself.
  bool overtakes = false;  // Whether a callback that was added earlier had not finished.
};

using TypeNamer = std::string (*)(uint8_t type);

struct Kernel {
  // Combines two or more sources from first to last. `result` may be one of them.
  void (*reduce)(std::byte* result, const std::byte* const* sources, int source_count,
                 size_t elements) = nullptr;
  size_t element_bytes = 1;
  // With two sources. It steers the algorithm, so it must not depend on the processor.
  bool is_memory_bound = true;
  // Whether adding one source at a time to a result so far gives the same bits.
  bool can_fold = false;
  // Set if a lossy codec may carry the sources.
  const FloatFormat* floats = nullptr;
};

class Copies;

// Only this rank's own input and output may overlap, and only by being the very same span.
struct Call {
  Signature signature;
  // Broadcast, all-reduce and reduce have these, and reduce-scatter has the output.
  Span input{};
  Span output{};
  // The others have a span to and from each rank.
  Spans inputs{};
  Spans outputs{};
  Kernel kernel{};
  DeviceMemory* device = nullptr;  // Where all spans live; null for the host.
  size_t word_bytes = 1;           // As in Coding.
  Copies* copies = nullptr;        // In place of `device`, if they are queued on it already.
  Origin origin{};

  // The sizes that this rank and a peer must agree on.
  size_t bytes_to(int peer) const { return inputs.empty() ? input.size : inputs[peer].size; }
  size_t bytes_from(int peer) const {
    return outputs.empty() ? std::max(input.size, output.size) : outputs[peer].size;
  }
};

}  // namespace pytorch_mpi
