// Keeps a group's sends and receives moving, outside the queue of collectives.
#pragma once

#include <condition_variable>

#include "algorithms/mailbox.hpp"
#include "group/work.hpp"
#include "settings.hpp"

namespace pytorch_mpi {

// A thread that waits for a transfer polls the mailbox. While none does, a background thread does.
class TransferPump : public std::enable_shared_from_this<TransferPump> {
 public:
  TransferPump(std::shared_ptr<Communicator> communicator, Settings settings);

  // `timeout` counts from wait(), so a receive may stay posted for as long as the program likes.
  c10::intrusive_ptr<Work> post(OperationKind kind, const at::Tensor& tensor, int peer, int tag,
                                Duration timeout);
  // Lets the background thread end once nothing is under way.
  void close();

 private:
  class TensorTransfer;
  class Handle;

  bool poll();
  void publish(Transfers ended);
  void drive(Handle& handle, std::optional<Duration> limit);
  void give_up(Handle& handle, const std::string& reason);
  bool peer_has_exited(int peer) const;
  std::string name_peer(int peer) const;
  void pump_in_background();

  const std::shared_ptr<Communicator> communicator_;
  const Settings settings_;
  std::atomic<int> waiters_{0};

  std::mutex mutex_;
  std::condition_variable wake_thread_;
  Mailbox mailbox_;
  std::exception_ptr failure_;
  bool has_thread_ = false;
  bool closed_ = false;
};

}  // namespace pytorch_mpi
