// This process's latest calls, in the format of PyTorch's flight recorder.
//
// PyTorch exports no way to add to its own. As with Gloo, sends and receives get no entry, because
// PyTorch's analyser would expect every member of the group to make them.
#pragma once

#include "comm/observer.hpp"
#include "torch/calls/tensor_call.hpp"

namespace pytorch_mpi::flight_recorder {

// It numbers the group's collectives as they start, which unlike the order of the calls is the same
// on every rank.
struct GroupRecord final : Observer {
  void on_start(const Request& request) override;
  void on_end(const Request& request) override;

  int address;  // Its number in this process.
  std::vector<int> world_ranks;
  // PyTorch names a group after it is made, so these are set with its first collective.
  std::string name;
  std::string description;
  std::atomic<uint64_t> made{0};
  std::atomic<uint64_t> started{0};
  std::atomic<uint64_t> latest_id{0};  // Of those that have started.
};

// Zero turns the entries off. Calls are still counted.
void set_capacity(size_t entries);
bool is_on();

std::shared_ptr<GroupRecord> add_group(int address, std::vector<int> world_ranks);
// Returns the id for the call's requests.
uint64_t add_collective(GroupRecord& group, const TensorCall& call, Duration timeout);
void note_transfer(CallType kind);

// Empty if that group is gone.
std::optional<uint64_t> collectives_of(int address);
// "Its last call was barrier, 3.2 s ago."
std::string describe_last_call();
// A pickle. It needs no GIL.
std::string dump();

}  // namespace pytorch_mpi::flight_recorder
