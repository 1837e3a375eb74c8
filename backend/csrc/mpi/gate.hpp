// Keeps threads away from something that is being shut down.
#pragma once

#include <atomic>
#include <utility>

namespace pytorch_mpi {

// After close(), no new pass is valid; once is_empty() too, nobody is inside.
class Gate {
 public:
  class Pass {
   public:
    Pass() = default;
    explicit Pass(Gate& gate) : gate_(&gate) {
      ++gate.inside_;
      if (gate.closed_) release();
    }
    Pass(Pass&& other) noexcept : gate_(std::exchange(other.gate_, nullptr)) {}
    Pass& operator=(Pass&& other) noexcept {
      std::swap(gate_, other.gate_);
      return *this;
    }
    ~Pass() { release(); }

    explicit operator bool() const { return gate_ != nullptr; }
    void release() {
      if (gate_) --std::exchange(gate_, nullptr)->inside_;
    }

   private:
    Gate* gate_ = nullptr;
  };

  Pass enter() { return Pass(*this); }
  void close() { closed_ = true; }
  bool is_closed() const { return closed_; }
  bool is_empty() const { return inside_ == 0; }

 private:
  std::atomic<long> inside_{0};
  std::atomic<bool> closed_{false};
};

}  // namespace pytorch_mpi
