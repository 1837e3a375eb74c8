// Watches a queue's requests, and has no say in them. Only the queue's driver calls it.
#pragma once

#include "comm/request.hpp"
#include "core/executor/framing.hpp"

namespace pytorch_mpi {

// What a poll has found.
struct Activity {
  // A queue is idle unless some call waits for it, and also while a call waits for its own device.
  enum { kIdle, kMoving, kWaitingForPeers } state = kIdle;
  size_t piece_bytes = 0;  // The largest that is awaited.
  BytesSent sent{};
};

class Observer {
 public:
  virtual ~Observer() = default;

  // A collective has reached the front of its queue.
  virtual void on_start(const Request&) {}
  virtual void on_end(const Request&) {}
  // All of a collective's bytes come before its end.
  virtual void on_sent(const BytesSent&) {}
  virtual void before_poll() {}
  virtual void after_poll(const Activity&) {}
};

}  // namespace pytorch_mpi
