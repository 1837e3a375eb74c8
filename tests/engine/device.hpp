// A device whose copies finish late, and whose bytes look wrong to a host that reads them itself.
#pragma once

#include <utility>

#include "base/memory.hpp"

namespace pytorch_mpi::tests {

class LateDevice final : public DeviceMemory {
 public:
  static constexpr std::byte kMask{0x5a};

  void start_download(std::byte* host, Span from) override {
    copies_.push_back({host, from.data, from.size, kMask});
  }
  void start_upload(Span to, const std::byte* host) override {
    copies_.push_back({to.data, host, to.size, kMask});
  }
  void start_copy(Span to, Span from) override {
    copies_.push_back({to.data, from.data, from.size, std::byte{0}});
  }
  bool is_idle() override {
    if (++polls_ % 2) return copies_.empty();
    for (const auto& [to, from, bytes, mask] : std::exchange(copies_, {})) {
      for (size_t i = 0; i < bytes; ++i) to[i] = from[i] ^ mask;
    }
    return true;
  }
  std::shared_ptr<std::byte> allocate(size_t bytes) override { return allocate_pinned(bytes); }
  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override {
    return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  }
  int index() const override { return 0; }
  bool is_direct() const override { return false; }
  void with_device(const std::function<void()>& action) override { action(); }

 private:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
    std::byte mask;
  };

  std::vector<Copy> copies_;
  size_t polls_ = 0;
};

}  // namespace pytorch_mpi::tests
