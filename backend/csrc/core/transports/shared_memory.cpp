#include "core/transports/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>
#include <utility>

namespace pytorch_mpi {

std::unique_ptr<SharedMemory> SharedMemory::create(size_t bytes) {
  std::unique_ptr<SharedMemory> memory(
      new SharedMemory(memfd_create("pytorch-mpi", MFD_CLOEXEC), bytes));
  if (ftruncate(memory->descriptor_, bytes) != 0 || !memory->map()) return nullptr;
  return memory;
}

std::unique_ptr<SharedMemory> SharedMemory::attach(const Address& address, size_t bytes) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  // In another PID namespace, that path leads to some other process's file.
  struct stat file;
  if (stat(path.c_str(), &file) != 0 || file.st_dev != address.device ||
      file.st_ino != address.inode || static_cast<size_t>(file.st_size) != bytes) {
    return nullptr;
  }
  std::unique_ptr<SharedMemory> memory(
      new SharedMemory(open(path.c_str(), O_RDWR | O_CLOEXEC), bytes));
  if (!memory->map()) return nullptr;
  return memory;
}

SharedMemory::~SharedMemory() {
  stop_offering();
  if (data_) munmap(data_, bytes_);
}

SharedMemory::Address SharedMemory::address() const {
  struct stat file;
  if (fstat(descriptor_, &file) != 0) return {};
  return {getpid(), descriptor_, file.st_dev, file.st_ino};
}

void SharedMemory::stop_offering() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

bool SharedMemory::map() {
  void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (mapped != MAP_FAILED) data_ = static_cast<std::byte*>(mapped);
  return data_ != nullptr;
}

}  // namespace pytorch_mpi
