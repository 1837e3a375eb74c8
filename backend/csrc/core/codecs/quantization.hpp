// The lossy codecs. Each turns a piece into two planes, of which the first has a byte for each
// value.
//
// With int8, each *block* of values shares a *scale*, and the second plane holds the scales'
// exponents. A scale is a power of two, so every type holds the restored values exactly.
//
// Quantizing restored values changes nothing. An all-reduce relies on that: whoever owns a result
// rounds it once, and it then reaches every rank with the same bits, by any route.
#pragma once

#include "core/base/compression.hpp"
#include "core/base/memory.hpp"

namespace pytorch_mpi::codecs {

// Rounding takes no value beyond this multiple of the largest, with room for a sum's own rounding.
constexpr double kMostGrowth = 1 + 1.0 / 64;

// The largest magnitude among the finite values, or zero.
float largest_finite(Span piece, const Coding& coding);
size_t quantized_bytes(Codec codec, size_t count);
// Returns false if a value is not finite, or is so large that rounding could make it infinite.
bool quantize(Span piece, const Coding& coding, std::byte* planes);
void restore(const std::byte* planes, const Coding& coding, Span piece);

}  // namespace pytorch_mpi::codecs
