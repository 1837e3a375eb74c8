// Sums of float32, which is what the lossy codecs take.
#pragma once

#include <doctest/doctest.h>

#include <cfloat>
#include <cstring>
#include <random>

#include "core/base/call.hpp"

namespace pytorch_mpi::tests {

using Floats = std::vector<float>;

constexpr FloatFormat kFloat32{
    [](const std::byte* from, float*, size_t) { return reinterpret_cast<const float*>(from); },
    [](const float* from, std::byte* to, size_t count) { std::memcpy(to, from, 4 * count); },
    FLT_MAX};

inline void add_floats(std::byte* result, const std::byte* const* sources, int count,
                       size_t elements) {
  for (size_t i = 0; i < elements; ++i) {
    float sum = 0;
    for (int source = 0; source < count; ++source)
      sum += reinterpret_cast<const float*>(sources[source])[i];
    reinterpret_cast<float*>(result)[i] = sum;
  }
}

constexpr Kernel kSum{add_floats, sizeof(float), true, true, &kFloat32};

template <typename T>
Span span_of(std::vector<T>& items) {
  return {reinterpret_cast<std::byte*>(items.data()), items.size() * sizeof(T)};
}

inline Floats normal_floats(size_t count, std::mt19937& random) {
  Floats values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  return values;
}

inline bool have_same_bits(const Floats& one, const Floats& other) {
  return one.size() == other.size() && !std::memcmp(one.data(), other.data(), 4 * one.size());
}

}  // namespace pytorch_mpi::tests
