// The default group's key-value store, which other backends use to find each other.
//
// It is PyTorch's TCPStore, but neither end starts before its first use. A job that only uses MPI
// therefore needs no name resolution.
#pragma once

#include <poll.h>
#include <unistd.h>

#include "torch/compat.hpp"
#include "torch/process/exit.hpp"

namespace pytorch_mpi {

class LazyStore final : public compat::ForwardingStore {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;
  // It takes the GIL, and must last as long as the process.
  using FindHost = std::function<std::string(Duration timeout)>;

  LazyStore(const FindHost& find_host, uint16_t port, Duration timeout)
      : ForwardingStore(bounded(timeout)), find_host_(find_host), port_(port) {}

  c10::intrusive_ptr<c10d::Store> clone() PYTORCH_MPI_OVERRIDE_IF_PRESENT {
    return c10::make_intrusive<LazyStore>(find_host_, port_, timeout_);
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
    std::unique_lock lock(mutex_);
    if (client_) return *client_;
    c10d::TCPStoreOptions options;
    options.port = port_;
    options.waitWorkers = false;
    options.timeout = timeout_;
    compat::avoid_libuv(
        options);  // A client never uses it, yet fails if it is asked for and missing.
    lock.unlock();
    const std::string host = find_host_(options.timeout);
    lock.lock();
    if (!client_) client_ = c10::make_intrusive<c10d::TCPStore>(host, options);
    return *client_;
  }

  const FindHost& find_host_;
  const uint16_t port_;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> client_;
};

// The server lives as long as the process, so that it outlasts the interpreter of a rank 0 that
// finishes first.
inline void serve_store(int listener, const std::string& host, uint16_t port) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = listener;
  if (!compat::kStorePrefersLibuv) compat::avoid_libuv(options);
  std::thread([=]() mutable {
    for (pollfd connection{listener, POLLIN, 0}; poll(&connection, 1, -1) < 0 && errno == EINTR;) {
    }
    // Not every PyTorch is built with libuv, and none exports a way to ask.
    for (const bool is_last_try : {false, true}) {
      try {
        for (const c10d::TCPStore server(host, options);;) pause();
      } catch (const std::exception& error) {
        if (is_last_try)
          process_exit::end_job(1, c10::str("the store did not start: ", error.what()));
        compat::avoid_libuv(options);
      }
    }
  }).detach();
}

}  // namespace pytorch_mpi
