#include "core/kernels/kernels.hpp"

#include <algorithm>
#include <cmath>
#include <complex>
#include <functional>
#include <limits>
#include <type_traits>

#include "core/kernels/formats.hpp"

namespace pytorch_mpi {
namespace {

using formats::Converted;
using formats::Native;

// Small enough for a block's running result to stay in the first-level cache.
constexpr size_t kBlock = 512;

// A NaN on either side wins.
struct Min {
  template <typename T>
  T operator()(T a, T b) const {
    return (a < b) | (a != a) ? a : b;
  }
};
struct Max {
  template <typename T>
  T operator()(T a, T b) const {
    return (a > b) | (a != a) ? a : b;
  }
};
// Keeps 16-bit factors from being promoted to a signed int, which could overflow.
struct WrappingProduct {
  template <typename T>
  T operator()(T a, T b) const {
    return static_cast<T>(1u * a * b);
  }
};

template <typename Combine, typename T>
PYTORCH_MPI_VECTORIZED void combine(T* result, const T* left, const T* right, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) result[i] = Combine()(left[i], right[i]);
}

// Returns whether all quotients are finite.
template <typename T>
PYTORCH_MPI_VECTORIZED bool divide_all(T* values, T divisor, size_t count) {
  int all_finite = 1;
  for (size_t i = 0; i < count; ++i) {
    values[i] /= divisor;
    all_finite &= std::abs(values[i]) <= std::numeric_limits<T>::max();
  }
  return all_finite;
}

// The same stretch of elements in every source.
template <typename Format>
struct Block {
  using Wide = typename Format::Wide;

  const Wide* widen(int source, Wide* room) const {
    return Format::widen(reinterpret_cast<const typename Format::Stored*>(sources[source]) + offset,
                         room, count);
  }

  // Only the last step writes to `result`, so that it may be one of the sources.
  template <typename Combine>
  void fold(Wide* result) const {
    alignas(64) Wide running[kBlock], room[kBlock];
    const Wide* left = widen(0, running);
    for (int source = 1; source < source_count; ++source) {
      Wide* to = source + 1 == source_count ? result : running;
      combine<Combine>(to, left, widen(source, room), count);
      left = running;
    }
  }

  const std::byte* const* sources;
  int source_count;
  size_t offset;
  size_t count;
};

template <typename Combine>
struct Fold {
  template <typename Format>
  static void apply(const Block<Format>& block, typename Format::Wide* result) {
    block.template fold<Combine>(result);
  }
};

struct Average {
  template <typename Format, typename Wide = typename Format::Wide>
  static void apply(const Block<Format>& block, Wide* result) {
    alignas(64) Wide sums[kBlock];
    block.template fold<std::plus<Wide>>(sums);
    if constexpr (std::is_floating_point_v<Wide>) {
      if (!divide_all<Wide>(sums, block.source_count, block.count)) redo_overflows(block, sums);
    } else {
      for (size_t i = 0; i < block.count; ++i) sums[i] /= block.source_count;
    }
    std::copy_n(sums, block.count, result);
  }

  // Scaling by a power of two is exact, so this gives what a wider exponent would have given.
  template <typename Format, typename Wide>
  static void redo_overflows(const Block<Format>& block, Wide* averages) {
    const Wide scale = std::ldexp(Wide{1}, -std::ilogb(block.source_count) - 1);
    Wide sums[kBlock] = {}, room[kBlock];
    for (int source = 0; source < block.source_count; ++source) {
      const Wide* terms = block.widen(source, room);
      for (size_t i = 0; i < block.count; ++i) sums[i] += terms[i] * scale;
    }
    for (size_t i = 0; i < block.count; ++i) {
      if (!std::isfinite(averages[i])) averages[i] = sums[i] / block.source_count / scale;
    }
  }
};

template <typename Format, typename Method>
void reduce_blocks(std::byte* result, const std::byte* const* sources, int source_count,
                   size_t elements) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  for (size_t offset = 0; offset < elements; offset += kBlock) {
    const Block<Format> block{sources, source_count, offset, std::min(kBlock, elements - offset)};
    Stored* to = reinterpret_cast<Stored*>(result) + offset;
    if constexpr (std::is_same_v<Stored, Wide>) {
      Method::apply(block, to);
    } else {
      alignas(64) Wide wide[kBlock];
      Method::apply(block, wide);
      Format::narrow(wide, to, block.count);
    }
  }
}

template <typename Format>
void sum_half_precision(std::byte* result, const std::byte* const* sources, int source_count,
                        size_t elements) {
  using Stored = typename Format::Stored;
  if (source_count > 2) {
    return reduce_blocks<Format, Fold<std::plus<float>>>(result, sources, source_count, elements);
  }
  Format::add(reinterpret_cast<Stored*>(result), reinterpret_cast<const Stored*>(sources[0]),
              reinterpret_cast<const Stored*>(sources[1]), elements);
}

template <typename Format, typename Method>
Kernel kernel() {
  static_assert(kLargestElement % sizeof(typename Format::Stored) == 0);
  constexpr bool kIsWide = std::is_same_v<typename Format::Stored, typename Format::Wide>;
  return {reduce_blocks<Format, Method>, sizeof(typename Format::Stored), kIsWide,
          kIsWide && !std::is_same_v<Method, Average>};
}

template <typename Format>
constexpr float kLargest = std::numeric_limits<float>::max();
template <>
constexpr float kLargest<formats::BFloat16> = 0x1.fep127f;
template <>
constexpr float kLargest<formats::Float16> = 65504;

// Lets a lossy codec carry the kernel's sources, if float32 holds them and they can be made
// shorter.
template <typename Format>
Kernel allowing_loss(Kernel sum) {
  using Stored = typename Format::Stored;
  if constexpr (std::is_same_v<typename Format::Wide, float> && sizeof(Stored) > 1) {
    static constexpr FloatFormat kFloats{
        [](const std::byte* elements, float* room, size_t count) {
          return Format::widen(reinterpret_cast<const Stored*>(elements), room, count);
        },
        [](const float* values, std::byte* elements, size_t count) {
          Format::narrow(values, reinterpret_cast<Stored*>(elements), count);
        },
        kLargest<Format>};
    sum.floats = &kFloats;
  }
  return sum;
}

template <typename Format>
std::optional<Kernel> floating_kernel(Operation operation) {
  using Wide = typename Format::Wide;
  switch (operation) {
    case Operation::kSum:
      if constexpr (sizeof(typename Format::Stored) == 2) {
        return allowing_loss<Format>({sum_half_precision<Format>, 2, true});
      } else {
        return allowing_loss<Format>(kernel<Format, Fold<std::plus<Wide>>>());
      }
    case Operation::kAverage:
      return allowing_loss<Format>(kernel<Format, Average>());
    case Operation::kProduct:
      return kernel<Format, Fold<std::multiplies<Wide>>>();
    case Operation::kMin:
      return kernel<Format, Fold<Min>>();
    case Operation::kMax:
      return kernel<Format, Fold<Max>>();
    default:
      return std::nullopt;
  }
}

template <typename T>
std::optional<Kernel> integer_kernel(Operation operation) {
  // Unsigned arithmetic wraps around, and gives the same bits as two's complement.
  using Bits = std::make_unsigned_t<T>;
  using Roomy = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
  switch (operation) {
    case Operation::kSum:
      return kernel<Native<Bits>, Fold<std::plus<Bits>>>();
    case Operation::kAverage:
      return kernel<Converted<T, Roomy>, Average>();
    case Operation::kProduct:
      return kernel<Native<Bits>, Fold<WrappingProduct>>();
    case Operation::kMin:
      return kernel<Native<T>, Fold<Min>>();
    case Operation::kMax:
      return kernel<Native<T>, Fold<Max>>();
    case Operation::kAnd:
      return kernel<Native<Bits>, Fold<std::bit_and<Bits>>>();
    case Operation::kOr:
      return kernel<Native<Bits>, Fold<std::bit_or<Bits>>>();
    case Operation::kXor:
      return kernel<Native<Bits>, Fold<std::bit_xor<Bits>>>();
    default:
      return std::nullopt;
  }
}

std::optional<Kernel> bool_kernel(Operation operation) {
  switch (operation) {
    case Operation::kAverage:
      return std::nullopt;
    case Operation::kSum:
    case Operation::kMax:
      return integer_kernel<uint8_t>(Operation::kOr);
    case Operation::kProduct:
    case Operation::kMin:
      return integer_kernel<uint8_t>(Operation::kAnd);
    default:
      return integer_kernel<uint8_t>(operation);
  }
}

template <typename Part>
std::optional<Kernel> complex_kernel(Operation operation) {
  if (operation == Operation::kSum || operation == Operation::kAverage) {
    return floating_kernel<Part>(operation);
  }
  if constexpr (std::is_floating_point_v<typename Part::Stored>) {
    using Complex = std::complex<typename Part::Stored>;
    if (operation == Operation::kProduct) {
      return kernel<Native<Complex>, Fold<std::multiplies<Complex>>>();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Kernel> find_kernel(ElementType type, Operation operation) {
  using Type = ElementType;
  using namespace formats;
  // clang-format off
  switch (type) {
    case Type::kFloat16:        return floating_kernel<Float16>(operation);
    case Type::kBfloat16:       return floating_kernel<BFloat16>(operation);
    case Type::kFloat32:        return floating_kernel<Native<float>>(operation);
    case Type::kFloat64:        return floating_kernel<Native<double>>(operation);
    case Type::kComplex32:      return complex_kernel<Float16>(operation);
    case Type::kComplex64:      return complex_kernel<Native<float>>(operation);
    case Type::kComplex128:     return complex_kernel<Native<double>>(operation);
    case Type::kE4M3:           return floating_kernel<Converted<E4M3>>(operation);
    case Type::kE4M3Saturating: return floating_kernel<Converted<E4M3Saturating>>(operation);
    case Type::kE4M3Fnuz:       return floating_kernel<Converted<E4M3Fnuz>>(operation);
    case Type::kE5M2:           return floating_kernel<Converted<E5M2>>(operation);
    case Type::kE5M2Fnuz:       return floating_kernel<Converted<E5M2Fnuz>>(operation);
    case Type::kInt8:           return integer_kernel<int8_t>(operation);
    case Type::kInt16:          return integer_kernel<int16_t>(operation);
    case Type::kInt32:          return integer_kernel<int32_t>(operation);
    case Type::kInt64:          return integer_kernel<int64_t>(operation);
    case Type::kUint8:          return integer_kernel<uint8_t>(operation);
    case Type::kUint16:         return integer_kernel<uint16_t>(operation);
    case Type::kUint32:         return integer_kernel<uint32_t>(operation);
    case Type::kUint64:         return integer_kernel<uint64_t>(operation);
    case Type::kBool:           return bool_kernel(operation);
  }
  // clang-format on
  return std::nullopt;
}

}  // namespace pytorch_mpi
