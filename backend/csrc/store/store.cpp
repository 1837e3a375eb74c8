#include "store/store.hpp"

#include <unistd.h>

#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "mpi/runtime.hpp"
#include "store/network.hpp"
#include "torch_compat.hpp"

namespace pytorch_mpi {
namespace {

using Bytes = std::vector<uint8_t>;
using Keys = std::vector<std::string>;

class LazyStore final : public compat::ForwardingStore {
 public:
  LazyStore(StoreAddress address, Duration timeout)
      : ForwardingStore(bounded(timeout)), address_(std::move(address)) {}

  c10::intrusive_ptr<c10d::Store> clone() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return open_store(address_, timeout_);
  }
  void set(const std::string& key, const Bytes& value) override { target().set(key, value); }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return target().compareSet(key, expected, desired);
  }
  Bytes get(const std::string& key) override { return target().get(key); }
  int64_t add(const std::string& key, int64_t value) override { return target().add(key, value); }
  bool deleteKey(const std::string& key) override { return target().deleteKey(key); }
  bool check(const Keys& keys) override { return target().check(keys); }
  int64_t getNumKeys() override { return target().getNumKeys(); }
  void wait(const Keys& keys) override { target().wait(keys); }
  void wait(const Keys& keys, const Duration& timeout) override { target().wait(keys, timeout); }
  void append(const std::string& key, const Bytes& value) override { target().append(key, value); }
  std::vector<Bytes> multiGet(const Keys& keys) override { return target().multiGet(keys); }
  void multiSet(const Keys& keys, const std::vector<Bytes>& values) override {
    target().multiSet(keys, values);
  }
  bool hasExtendedApi() const override { return true; }

  void setTimeout(const Duration& timeout) override {
    const std::lock_guard lock(mutex_);
    timeout_ = timeout;
    if (client_) client_->setTimeout(timeout);
  }

 private:
  c10d::Store& target() override {
    const std::lock_guard lock(mutex_);
    if (!client_) {
      const auto& [hosts, port] = address_;
      c10d::TCPStoreOptions options;
      options.port = port;
      options.waitWorkers = false;
      options.timeout = timeout_;
      // A client never uses it, yet fails if it is asked for and missing.
      compat::avoid_libuv(options);
      const bool is_local = hosts == Keys{network::kLoopback};
      client_ = c10::make_intrusive<c10d::TCPStore>(
          is_local ? hosts[0] : network::find_reachable(hosts, port, timeout_), options);
    }
    return *client_;
  }

  const StoreAddress address_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> client_;
};

c10::intrusive_ptr<c10d::Store> start_server(network::Listener listener, const std::string& host) {
  c10d::TCPStoreOptions options;
  options.port = listener.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = listener.socket;
  if (!compat::kStorePrefersLibuv) compat::avoid_libuv(options);
  try {
    return c10::make_intrusive<c10d::TCPStore>(host, options);
  } catch (const c10::Error&) {
    // Not every PyTorch is built with it, and none exports a way to ask.
    compat::avoid_libuv(options);
    return c10::make_intrusive<c10d::TCPStore>(host, options);
  }
}

}  // namespace

StoreAddress serve_store(const std::optional<std::string>& address) {
  const network::Listener listener = network::listen(address.value_or(network::kEveryAddress));
  std::thread([listener, host = address.value_or(network::kLoopback)] {
    network::wait_for_connection(listener);
    try {
      const auto server = start_server(listener, host);
      for (;;) pause();
    } catch (const std::exception& error) {
      runtime::end_job_after(Duration(0), c10::str("the store did not start: ", error.what()));
    }
  }).detach();
  return {address ? Keys{*address} : network::own_addresses(), listener.port};
}

c10::intrusive_ptr<c10d::Store> open_store(StoreAddress address, Duration timeout) {
  return c10::make_intrusive<LazyStore>(std::move(address), timeout);
}

}  // namespace pytorch_mpi
