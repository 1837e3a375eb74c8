// Memory that processes on one machine share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace pytorch_mpi {

// It has no name, so it takes no room in /dev/shm, which is small in containers, and nothing stays
// behind when a job is killed. It starts as zeros, and only pages that are touched use memory.
class SharedMemory {
 public:
  // How another process finds it, until stop_offering().
  struct Address {
    int64_t process = 0;
    int64_t descriptor = -1;
    uint64_t device = 0;
    uint64_t inode = 0;
  };

  // Both return null where the system refuses, as between containers.
  static std::unique_ptr<SharedMemory> create(size_t bytes);
  static std::unique_ptr<SharedMemory> attach(const Address& address, size_t bytes);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  Address address() const;
  void stop_offering();

 private:
  SharedMemory(int descriptor, size_t bytes) : descriptor_(descriptor), bytes_(bytes) {}
  bool map();

  int descriptor_;
  const size_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace pytorch_mpi
