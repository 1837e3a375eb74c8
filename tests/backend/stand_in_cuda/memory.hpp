// A board's memory. Its GPUs are integrated, so theirs and the pinned memory share one limit.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>

namespace stand_in {

constexpr int kDevices = 2;
constexpr int kPinned = -1;

struct Allocation {
  std::byte* start;
  size_t bytes;
  int device;  // Or kPinned.
  // By cuMemMap. Only such neighbours count as one range.
  bool is_mapped = false;
};

// Programs get addresses that fault. The same pages are mapped again, for copies and kernels.
class Memory {
 public:
  static constexpr size_t kCapacity = size_t{8} << 30;
  static constexpr size_t kGranularity = 2 << 20;

  Memory() {
    const int pages = memfd_create("stand-in GPU", MFD_CLOEXEC);
    if (ftruncate(pages, kAddresses) != 0) throw std::bad_alloc();
    const auto map = [&](int access) {
      return static_cast<std::byte*>(mmap(nullptr, kAddresses, access, MAP_SHARED, pages, 0));
    };
    forbidden_ = map(PROT_NONE);
    open_ = map(PROT_READ | PROT_WRITE);
    close(pages);
  }

  // Each range begins where the last one ended, as it can on a GPU.
  std::byte* reserve(size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::byte* start = forbidden_ + reserved_;
    reserved_ += (bytes + 4095) / 4096 * 4096;
    return reserved_ <= kAddresses ? start : nullptr;
  }

  bool take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (used_ + bytes > limit_) return false;
    used_ += bytes;
    return true;
  }
  void give_back(size_t bytes) {
    const std::lock_guard lock(mutex_);
    used_ -= bytes;
  }
  size_t free_bytes() {
    const std::lock_guard lock(mutex_);
    return limit_ - std::min(used_, limit_);
  }
  // As if other programs had taken the rest.
  void leave_free(size_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = used_ + std::min(bytes, kCapacity - used_);
  }

  void add(const Allocation& allocation) {
    const std::lock_guard lock(mutex_);
    allocations_[allocation.start] = allocation;
  }
  std::optional<Allocation> forget(void* start) {
    const std::lock_guard lock(mutex_);
    const auto node = allocations_.extract(static_cast<std::byte*>(start));
    if (!node) return std::nullopt;
    if (node.mapped().device != kPinned) madvise(opened(start), node.mapped().bytes, MADV_REMOVE);
    return node.mapped();
  }

  std::optional<Allocation> find(const void* address) {
    const std::lock_guard lock(mutex_);
    auto next = allocations_.upper_bound(static_cast<const std::byte*>(address));
    if (next == allocations_.begin()) return std::nullopt;
    const Allocation& before = (--next)->second;
    return address < before.start + before.bytes ? std::optional(before) : std::nullopt;
  }
  // Whether one copy or kernel may use this range. Ordinary host memory is not checked.
  bool is_one_range(const void* start, size_t bytes) {
    const std::byte* const end = static_cast<const std::byte*>(start) + bytes;
    std::optional<Allocation> part = find(start);
    if (!part) return bytes == 0 || opened(start) == start;
    while (part && part->is_mapped && part->start + part->bytes < end)
      part = find(part->start + part->bytes);
    return part && end <= part->start + part->bytes;
  }
  size_t pinned_bytes() {
    const std::lock_guard lock(mutex_);
    size_t bytes = 0;
    for (const auto& [_, each] : allocations_) bytes += each.device == kPinned ? each.bytes : 0;
    return bytes;
  }

  // Where the GPU finds the bytes of any address.
  std::byte* opened(const void* address) const {
    auto* const bytes = static_cast<std::byte*>(const_cast<void*>(address));
    return bytes >= forbidden_ && bytes < forbidden_ + kAddresses ? open_ + (bytes - forbidden_)
                                                                  : bytes;
  }

 private:
  // With expandable_segments, PyTorch reserves more than the capacity for each stream.
  static constexpr size_t kAddresses = size_t{1} << 40;

  std::byte* forbidden_;
  std::byte* open_;
  std::mutex mutex_;
  size_t reserved_ = 0, used_ = 0, limit_ = kCapacity;
  std::map<const std::byte*, Allocation> allocations_;
};

}  // namespace stand_in
