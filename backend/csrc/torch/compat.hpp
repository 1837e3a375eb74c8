// All that differs between PyTorch versions in C++. CMake sets the PYTORCH_MPI_HAS_* macros from
// what it finds in the headers, because vendors alter version numbers.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <type_traits>

// Marks a method that overrides in newer versions, and is merely unused in older ones.
#define PYTORCH_MPI_OVERRIDE_IF_PRESENT

namespace pytorch_mpi::compat {

template <typename Options, typename = void>
constexpr bool kHasAsyncFlag = false;
template <typename Options>
constexpr bool kHasAsyncFlag<Options, std::void_t<decltype(Options::asyncOp)>> = true;

// Before 2.8, most collectives are not told whether their caller is about to wait. Those that have
// the flag are not always given it, and it is then true.
constexpr bool kKnowsWhoWaits = kHasAsyncFlag<c10d::AllreduceOptions>;
template <typename Options>
bool is_blocking([[maybe_unused]] const Options& options) {
  if constexpr (kHasAsyncFlag<Options>) return !options.asyncOp;
  return false;
}

// Later versions renamed this type, and kept the old name as an alias.
using PreMultiplier = c10d::NCCLPreMulSumSupplement;

// Only the libuv store has queues. Before those, it could not take a socket that already listens.
constexpr bool kStorePrefersLibuv = PYTORCH_MPI_HAS_STORE_QUEUES;

// From 2.16 on there is no other store, and asking for one draws a warning.
inline void avoid_libuv([[maybe_unused]] c10d::TCPStoreOptions& options) {
#if PYTORCH_MPI_HAS_STORE_WITHOUT_LIBUV
  options.useLibUV = false;
#endif
}

// Forwards the parts of a store's interface that only some versions have.
class ForwardingStore : public c10d::Store {
 public:
  using c10d::Store::Store;

#if PYTORCH_MPI_HAS_STORE_QUEUES
  void queuePush(const std::string& key, const std::vector<uint8_t>& value) override {
    target().queuePush(key, value);
  }
  std::vector<uint8_t> queuePop(const std::string& key, bool block) override {
    return target().queuePop(key, block);
  }
  int64_t queueLen(const std::string& key) override { return target().queueLen(key); }
#endif
#if PYTORCH_MPI_HAS_STORE_LIST_KEYS
  std::vector<std::string> listKeys() override { return target().listKeys(); }
#endif

 protected:
  virtual c10d::Store& target() = 0;
};

}  // namespace pytorch_mpi::compat
