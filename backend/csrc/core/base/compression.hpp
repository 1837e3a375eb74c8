// The terms in which the layers speak of compression.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pytorch_mpi {

// The values of PYTORCH_MPI_COMPRESSION.
enum class Compression : uint8_t { kAuto, kOff, kLossless, kBfloat16, kInt8 };
constexpr const char* kCompressionNames[] = {"auto", "off", "lossless", "bfloat16", "int8"};

// What a call uses. The numbers are part of the wire protocol.
enum class Codec : uint8_t { kNone, kLossless, kBfloat16, kInt8 };
constexpr const char* kCodecNames[] = {"none", "lossless", "bfloat16", "int8"};

inline bool is_lossy(Codec codec) {
  return codec == Codec::kBfloat16 || codec == Codec::kInt8;
}

// A type that float32 holds exactly, which is what a lossy codec takes.
struct FloatFormat {
  // Returns `room`, or the elements themselves if they are float32.
  const float* (*widen)(const std::byte* elements, float* room, size_t count);
  void (*narrow)(const float* values, std::byte* elements, size_t count);
  float largest;  // Of its finite values.
};

struct Coding {
  Codec codec = Codec::kNone;
  size_t word_bytes = 1;  // Of a real number, or of one part of a complex one.
  const FloatFormat* floats = nullptr;
};

}  // namespace pytorch_mpi
