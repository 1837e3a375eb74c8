// The transport that MPI carries.
//
// A message is an *envelope*, which holds the header and a small payload. A larger payload follows
// by itself, and is received only once the envelope has said how long it is. That is needed because
// Open MPI writes all of a large message, however short the receive is.
//
// Over TCP, that payload travels in *fragments* that Open MPI's TCP sends eagerly. A longer
// one would wait for the receiver's answer, which queues behind the receiver's own data, so that
// the two directions of a link took turns. The last fragment is synchronous, which holds the sender
// back. Nothing holds back an envelope, so in a long run of small payloads some follow by
// themselves too. In lockstep no data is in the answer's way, so payloads stay whole.
//
// A rank that only sends now and then adds a *marker* to an envelope: an empty synchronous message,
// which completes when the receiver has got that far. It waits for that only once it is far ahead.
#pragma once

#include <deque>
#include <list>

#include "core/schedules/topology.hpp"
#include "mpi/lanes.hpp"
#include "mpi/requests.hpp"

namespace pytorch_mpi {

// Callers hold a pass of session.gate.
class MpiTransport final : public Transport {
 public:
  // Transfers are received in any order, so only the mailbox can tell when to hold those back.
  enum class Traffic { kCollectives, kTransfers };

  MpiTransport(MPI_Comm communicator, const Members& members, std::vector<int> addresses,
               Traffic traffic);
  ~MpiTransport() override;

  bool needs_buffer(size_t bytes) const override { return bytes > kLargestEnclosed; }
  bool has_room(int peer) override { return links_[peer].outgoing.size() < most_outgoing_; }
  size_t most_outgoing() const override { return most_outgoing_; }
  // Suits it to the links. Ranks need not do that at the same time.
  void adapt_to(const Topology& topology);
  // So many share each payload from now on. With none, it travels whole.
  void fragment_for(int tcp_links) { tcp_links_ = tcp_links; }
  void send(int peer, const Header& header, const Piece& payload) override;
  bool is_flushed(int peer) const override { return links_[peer].outgoing.empty(); }
  const Message* peek(int peer) override;
  void release(int peer) override;
  bool progress(ReceiveBuffers& buffers) override;

 private:
  static constexpr size_t kLargestEnclosed = 64 << 10;
  // For each peer. With most_outgoing_, it bounds the buffers and the requests that MPI tests.
  static constexpr size_t kPayloadsIncoming = 2;
  static constexpr size_t kLongestEnclosedRun = 384 << 10;

  struct InFlight {
    std::unique_ptr<std::byte[]> envelope;
    Message message{};
    bool has_payload = false;  // Incoming only: enclosed, or asked for.
    int requests = 0;
  };
  // An envelope that is on its way in. Only its content says who has sent it.
  struct Unread {
    int source;
    InFlight content;
  };
  struct Link {
    std::deque<InFlight> outgoing;
    std::deque<InFlight> incoming;
    uint32_t latest_call = 0;
    size_t enclosed_run = 0;  // In bytes, of that call.
    uint32_t latest_call_heard = 0;
    size_t backlog = 0;  // What the peer may not have taken yet.
    MPI_Request marker = MPI_REQUEST_NULL;
    size_t marked = 0;  // The part of the backlog that the marker stands for.
    size_t payloads_sent = 0;
  };

  bool post_marker_if_due(int peer);
  void track(MPI_Request request, InFlight& message);
  bool read_envelopes();
  void sort_envelopes();
  bool ask_for_payloads(int peer, ReceiveBuffers& buffers);

  const Members& members_;
  const Lanes lanes_;
  const Traffic traffic_;
  uint8_t tcp_links_ = 2;  // So that the probe which counts them is dealt out evenly.
  size_t most_outgoing_;
  std::vector<Link> links_;
  std::list<Unread> unread_;
  Requests<InFlight*> requests_;
};

}  // namespace pytorch_mpi
