// Where this process's time in calls has gone, and what it has sent, for `run --report`.
#pragma once

#include "comm/observer.hpp"
#include "core/schedules/topology.hpp"

namespace pytorch_mpi {

struct Usage {
  std::atomic<bool> is_counted{false};
  std::atomic<Clock::rep> waiting{0};
  std::atomic<Clock::rep> transferring{0};
  std::atomic<uint64_t> bytes{0};
  std::atomic<uint64_t> compressed_bytes{0};
  // As measured for the largest group that spans machines.
  std::atomic<double> link_rate{0};
  std::atomic<double> link_delay{0};
  std::atomic<int> machines{1};
};

inline Usage usage;

// Books one queue's time at every poll, so that a call which never ends counts too.
//
// The hosts' clocks cannot say who came last. So a *lull*, in which nothing moves, counts as
// waiting for as long as it outlasts what the link needs for a piece.
class UsageMeter final : public Observer {
 public:
  explicit UsageMeter(const Topology& topology) : link_rate_(topology.speeds.rate) {
    if (topology.machine_map.machines() <= usage.machines) return;
    usage.machines = topology.machine_map.machines();
    usage.link_rate = topology.speeds.rate;
    usage.link_delay = topology.speeds.delay;
  }

  void before_poll() override {
    if (!usage.is_counted) return;
    book(latest_.state == Activity::kWaitingForPeers ? latest_ : Activity{});
  }

  void on_sent(const BytesSent& sent) override {
    if (!usage.is_counted) return;
    usage.bytes += sent.plain;
    usage.compressed_bytes += sent.compressed;
  }

  void after_poll(const Activity& activity) override {
    if (!usage.is_counted) return;
    book(latest_ = activity);
    if (activity.state != Activity::kWaitingForPeers) lull_ = {};
  }

 private:
  void book(const Activity& activity) {
    const Clock::time_point now = Clock::now();
    const Clock::duration passed = now - std::exchange(booked_until_, now);
    if (activity.state == Activity::kMoving) usage.transferring += passed.count();
    if (activity.state != Activity::kWaitingForPeers) return;
    const auto piece_time = std::chrono::duration_cast<Clock::duration>(
        std::chrono::duration<double>(link_rate_ > 0 ? activity.piece_bytes / link_rate_ : 0));
    const Clock::duration on_link = std::clamp(piece_time - lull_, {}, passed);
    lull_ += passed;
    usage.transferring += on_link.count();
    usage.waiting += (passed - on_link).count();
  }

  const double link_rate_;  // It is zero within a machine.
  Activity latest_;
  Clock::time_point booked_until_ = Clock::now();
  Clock::duration lull_{};
};

}  // namespace pytorch_mpi
