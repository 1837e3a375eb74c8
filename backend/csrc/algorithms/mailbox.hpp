// Sends and receives between two ranks.
//
// The mailbox matches them itself: MPI's tags may be as narrow as 15 bits, and a tensor that goes
// in pieces cannot be received from "any source". A small tensor travels inside its *envelope*. A
// larger one is *offered*, and follows in pieces once the receiver has *accepted* it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "algorithms/memory.hpp"
#include "communicator/communicator.hpp"

namespace pytorch_mpi {

// One send or receive. The layer above supplies its memory.
class Transfer {
 public:
  static constexpr int kAnySource = -1;

  Transfer(int peer, int tag, size_t bytes) : peer(peer), tag(tag), bytes(bytes) {}
  virtual ~Transfer() = default;

  virtual bool is_ready() = 0;  // Whether the memory may be used yet.
  virtual Span open() = 0;
  virtual void close() = 0;
  virtual DeviceMemory* device() = 0;

  std::atomic<int> peer;  // The sender replaces kAnySource.
  const int tag;
  const size_t bytes;
  std::atomic<bool> is_matched{false};  // The peer has made its call, so this will finish.
  std::atomic<size_t> pieces_moved{0};
  std::exception_ptr error;
};

using Transfers = std::vector<std::shared_ptr<Transfer>>;

// Not thread-safe. Nothing blocks: poll() moves whatever can move.
class Mailbox {
 public:
  Mailbox(Communicator& communicator, size_t chunk_bytes);

  void send(std::shared_ptr<Transfer> transfer);
  void receive(std::shared_ptr<Transfer> transfer);
  // Takes back a receive that no message has matched. Returns false if it is too late.
  bool withdraw(const Transfer& transfer);

  // Appends the transfers that have ended, and returns whether anything happened.
  bool poll(Transfers& ended);
  // Ends every transfer with `error`. MPI may still be using their memory and the mailbox's.
  void fail_all(const std::exception_ptr& error, Transfers& ended);
  bool is_idle() const;

 private:
  enum class Kind : int32_t { kWhole, kOffer, kAccept, kRefuse };
  struct Header {
    Kind kind;
    int32_t tag;
    uint64_t id;
    uint64_t bytes;
  };
  struct Envelope {
    int peer;
    std::vector<std::byte> content;  // A header, and with kWhole the data.
    Header header() const;
  };
  struct EnvelopeInFlight {
    Envelope envelope;
    std::optional<Request> request;
    std::shared_ptr<Transfer> ends;
  };
  struct Match {
    std::shared_ptr<Transfer> transfer;
    Envelope envelope;
  };
  // The pieces of an accepted transfer, on either side.
  struct Stream {
    std::shared_ptr<Transfer> transfer;
    bool is_send;
    uint64_t id;
    size_t bytes;
    std::optional<Span> data{};  // Set once it has started.
    std::optional<Scratch> scratch{};
    std::byte* slots = nullptr;
    size_t pieces_posted = 0;
    std::deque<Request> in_flight{};
  };

  void post(int peer, Header header, std::shared_ptr<Transfer> whole = nullptr);
  void announce_ready_sends();
  void read_envelopes(Transfers& ended);
  void handle(Envelope envelope, Transfers& ended);
  void serve_matches(Transfers& ended);
  bool start(Stream& stream);
  bool move_pieces(Stream& stream);
  void advance_streams(Transfers& ended);
  void retire_envelopes(Transfers& ended);

  Communicator& communicator_;
  const size_t piece_bytes_;
  uint64_t next_id_ = 0;
  uint64_t events_ = 0;

  std::deque<std::shared_ptr<Transfer>> unannounced_sends_;
  std::list<Stream> offers_;
  std::list<std::shared_ptr<Transfer>> unmatched_receives_;
  std::list<Envelope> unmatched_envelopes_;
  std::list<Match> matches_;
  std::list<Stream> streams_;
  std::list<EnvelopeInFlight> outgoing_;
  std::optional<EnvelopeInFlight> incoming_;
  // Apart, so that sends and receives cannot starve each other.
  std::vector<Scratch> spare_for_sends_;
  std::vector<Scratch> spare_for_receives_;
};

}  // namespace pytorch_mpi
