// Where MPI carries a group's messages: straight to each peer, or through relays.
//
// A *lane* keeps the order of its messages, and has a tag of its own at their receiver. Envelopes
// have one, and payloads one for each way. MPI sees only a relayed message's last hop, so those
// lanes are told apart by their sender too, and an acknowledgement takes the place of MPI_Issend's.
#pragma once

#include "core/transports/transport.hpp"
#include "mpi/relay.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi {

// Callers hold a pass of session.gate.
class Lanes {
 public:
  // Each rank's tags follow from its address, which it gives to no other group.
  Lanes(MPI_Comm communicator, const Members& members, std::vector<int> addresses)
      : communicator_(communicator), members_(members), addresses_(std::move(addresses)) {}

  static int tags_for_an_address() { return relay::tags_for_each_tag() * lanes_for_an_address(); }

  bool is_relayed(int peer) const {
    return relay::cabling() &&
           relay::cabling()->needs_relay(session.rank, members_.world_rank(peer));
  }

  MPI_Request send_envelope(int peer, Span bytes) const { return send(peer, bytes, kEnvelopes, 0); }
  // Returns the rank of MPI that has brought the next one, and its length.
  std::optional<std::pair<int, int>> probe_for_envelope() const {
    int has_arrived = 0, bytes = 0;
    MPI_Status status;
    runtime::check(
        MPI_Iprobe(MPI_ANY_SOURCE, own_tag(kEnvelopes), communicator_, &has_arrived, &status),
        "MPI_Iprobe");
    if (!has_arrived) return std::nullopt;
    runtime::check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
    return std::pair(status.MPI_SOURCE, bytes);
  }
  // Only this group receives with its tags, so this gets the message that the probe saw. A request
  // of MPI_Imrecv would crash MPI_Testsome in Open MPI 5.0.7 over UCX.
  MPI_Request receive_envelope(int source, Span room) const {
    return receive(source, room, kEnvelopes);
  }

  // The last request finishes only once the peer has asked for the payload. Nothing is tested in
  // between, because MPI would send its own answers then, and deal the parts out unevenly.
  std::vector<MPI_Request> send_payload(int peer, const Spans& parts, int way, int links) const {
    const bool is_direct = !is_relayed(peer);
    const int lane = is_direct ? kPayloads : relayed_lane(session.rank, way);
    std::vector<MPI_Request> requests;
    for (const Span& part : parts) {
      // Open MPI's TCP moves on to the next link after an MPI_Issend, but skips one for MPI_Isend.
      const bool is_synchronous = links > 1 || &part == &parts.back();
      requests.push_back(send(peer, part, lane, way, is_synchronous ? MPI_Issend : MPI_Isend));
    }
    if (is_direct) return requests;
    const int answers = relayed_lane(members_.world_rank(peer), kAcknowledgements);
    requests.push_back(receive(MPI_ANY_SOURCE, {}, answers));
    return requests;
  }

  std::vector<MPI_Request> receive_payload(int peer, const Spans& parts, int way) const {
    const bool is_direct = !is_relayed(peer);
    const int sender = members_.world_rank(peer);
    std::vector<MPI_Request> requests;
    for (const Span part : parts) {
      requests.push_back(is_direct ? receive(sender, part, kPayloads)
                                   : receive(MPI_ANY_SOURCE, part, relayed_lane(sender, way)));
    }
    if (!is_direct)
      requests.push_back(send(peer, {}, relayed_lane(session.rank, kAcknowledgements), 0));
    return requests;
  }

 private:
  static constexpr int kEnvelopes = 0, kPayloads = 1, kFirstRelayed = 2;
  static constexpr int kAcknowledgements = Cabling::kWays;

  static int relayed_lane(int sender, int kind) {
    return kFirstRelayed + sender * (kAcknowledgements + 1) + kind;
  }
  static int lanes_for_an_address() { return relayed_lane(relay::cabling() ? session.size : 0, 0); }
  int tag_at(int rank, int lane) const { return addresses_[rank] * lanes_for_an_address() + lane; }
  int own_tag(int lane) const { return tag_at(members_.rank(), lane); }

  // `isend` is for a peer that needs no relay.
  MPI_Request send(int peer, Span bytes, int lane, int way,
                   decltype(&MPI_Isend) isend = MPI_Isend) const {
    const int to = members_.world_rank(peer), tag = tag_at(peer, lane);
    if (is_relayed(peer)) return relay::send(bytes, to, tag, communicator_, way);
    MPI_Request request;
    runtime::check(
        isend(bytes.data, static_cast<int>(bytes.size), MPI_BYTE, to, tag, communicator_, &request),
        "MPI_Isend");
    return request;
  }
  MPI_Request receive(int source, Span room, int lane) const {
    MPI_Request request;
    runtime::check(MPI_Irecv(room.data, static_cast<int>(room.size), MPI_BYTE, source,
                             own_tag(lane), communicator_, &request),
                   "MPI_Irecv");
    return request;
  }

  const MPI_Comm communicator_;
  const Members& members_;
  const std::vector<int> addresses_;
};

}  // namespace pytorch_mpi
