// Holds back a rank whose small sends run ahead of their receives.
//
// Each send spends *credit*, which the receiver gives back on request for what it has received. But
// a program may count on sending any amount before the first receive. So while the receiver takes
// nothing, the sender grants itself a *loan* every second, each twice as large as the last.
#pragma once

#include <utility>

#include "core/base/waiting.hpp"
#include "core/transports/transport.hpp"

namespace pytorch_mpi {

class Credit {
 public:
  static constexpr Duration kPatience{1000};

  // Returns false if the send must wait. Then keep asking.
  bool spend(size_t bytes) {
    if (bytes > balance_) {
      if (held_back_.tick() < kPatience) return false;
      balance_ += loan_;
      loan_ *= 2;
    }
    balance_ -= bytes;
    held_back_ = {};
    return true;
  }

  // True once for each answer, and so early that a receiver which keeps up delays no send.
  bool should_ask() { return balance_ < kLongestBacklog / 2 && !std::exchange(has_asked_, true); }

  void receive(size_t bytes) {
    balance_ = std::min(balance_ + bytes, kLongestBacklog);
    loan_ = kLongestBacklog;
    has_asked_ = false;
    held_back_ = {};
  }

 private:
  size_t balance_ = kLongestBacklog;
  size_t loan_ = kLongestBacklog;
  bool has_asked_ = false;
  Stopwatch held_back_;
};

}  // namespace pytorch_mpi
