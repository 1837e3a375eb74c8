// What a ProcessGroup shares with its calls, which may outlive it.
#pragma once

#include <set>

#include "comm/communicator.hpp"
#include "core/executor/queued_copies.hpp"
#include "mpi/connect.hpp"
#include "torch/callbacks/callback_thread.hpp"
#include "torch/callbacks/order.hpp"
#include "torch/devices/mirrors.hpp"
#include "torch/diagnosis/flight_recorder.hpp"
#include "torch/process/exit.hpp"
#include "torch/settings.hpp"

namespace pytorch_mpi {

// Passes are held by the calls that the host waits for, and by callbacks that hold a position.
// Those may yet need CUDA or the GIL, so no stream may start to wait meanwhile: see
// queued_copies.hpp.
inline Gate& host_driven_work() {
  static Gate& gate = *new Gate;
  return gate;
}

struct Group {
  Group(std::shared_ptr<MpiChannels> channels, Settings settings);

  const Members& members() const { return *channels->members; }
  Context context(Staging& staging) const {
    return {members(), channels->all_saturate_float8, staging};
  }
  // Each line is written once.
  void log_once(const std::string& line);

  // For the driver of the collectives: the last touches to a part as it starts, and the error that
  // the program gets, if there is one.
  void label(Call& part, const CallOrder& order);
  std::exception_ptr explain_collective(const Request& request, bool is_fatal) const;
  static std::exception_ptr explain_transfer(const Request& request);

  const std::shared_ptr<MpiChannels> channels;
  const Settings settings;
  const int address;  // No other group of this process ever has the same.
  const std::shared_ptr<flight_recorder::GroupRecord> record;
  // A program that has had one error from a group need not look at its other handles.
  const std::shared_ptr<std::atomic<bool>> has_reported_failure =
      std::make_shared<std::atomic<bool>>(false);
  Communicator communicator;
  const std::shared_ptr<CallbackThread> collective_callbacks = std::make_shared<CallbackThread>();
  const std::shared_ptr<CallbackThread> transfer_callbacks = std::make_shared<CallbackThread>();
  Workspaces collective_workspaces, transfer_workspaces;

  // These are for the calls that a stream waits for.
  Mirrors mirrors;
  std::mutex stream_mutex;  // The streams and the queue must get the collectives in one order.
  std::unordered_map<c10::Device, std::shared_ptr<Counters>> counters;

 private:
  CallbackNumbers callback_numbers_;
  std::mutex log_mutex_;
  std::set<std::string> logged_;
};

}  // namespace pytorch_mpi
