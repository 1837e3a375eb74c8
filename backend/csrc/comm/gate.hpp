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
      if (gate.state_++ & kClosed) release();
    }
    Pass(Pass&& other) noexcept : gate_(std::exchange(other.gate_, nullptr)) {}
    Pass& operator=(Pass&& other) noexcept {
      std::swap(gate_, other.gate_);
      return *this;
    }
    ~Pass() { release(); }

    explicit operator bool() const { return gate_ != nullptr; }
    void release() {
      if (gate_) --std::exchange(gate_, nullptr)->state_;
    }

   private:
    Gate* gate_ = nullptr;
  };

  Pass enter() { return Pass(*this); }
  void close() { state_ |= kClosed; }
  bool close_if_empty() {
    unsigned empty = 0;
    return state_.compare_exchange_strong(empty, kClosed);
  }
  bool is_closed() const { return state_ & kClosed; }
  bool is_empty() const { return (state_ & ~kClosed) == 0; }

 private:
  static constexpr unsigned kClosed = 1u << 31;
  std::atomic<unsigned> state_{0};  // The other bits count the passes.
};

}  // namespace pytorch_mpi
