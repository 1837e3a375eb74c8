#include "mpi/transport.hpp"

#include <utility>

#include "core/schedules/schedule.hpp"

namespace pytorch_mpi {
namespace {

constexpr size_t kFragmentBytes = 60 << 10;

// It heads an envelope. An enclosed payload follows, where elements of any type are aligned.
struct alignas(kLargestElement) Cover {
  Header header;
  int32_t sender;
  bool is_enclosed;  // Even an empty payload may not be.
  bool has_marker;
  uint8_t links;  // The payload has as many fragments for each. With none, it is whole.
  uint8_t way;
};

Cover cover_of(const std::byte* envelope) {
  Cover cover;
  std::memcpy(&cover, envelope, sizeof cover);
  return cover;
}

Spans parts_of(const Cover& cover, const Piece& payload) {
  const Span whole{payload.bytes.data, cover.header.bytes};
  const size_t links = cover.links;
  if (links == 0 || whole.size <= kFragmentBytes) return {whole};
  Spans parts(divide_up(whole.size, links * kFragmentBytes) * links);
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = whole.piece(i, divide_up(whole.size, parts.size()));
  return parts;
}

// A message's end is known only when the answer has come back, so twice as many are outgoing.
size_t outgoing_for(size_t pieces_in_flight) {
  return 2 * pieces_in_flight;
}

}  // namespace

MpiTransport::MpiTransport(MPI_Comm communicator, const Members& members,
                           std::vector<int> addresses, Traffic traffic)
    : members_(members),
      lanes_(communicator, members, std::move(addresses)),
      traffic_(traffic),
      most_outgoing_(outgoing_for(algorithms::kLeastPiecesInFlight)),
      links_(members.size()) {}

// After a failure, messages can still be in flight. MPI cannot take them back, so their buffers
// stay for the rest of the process.
MpiTransport::~MpiTransport() {
  if (const auto pass = session.gate.enter()) {
    requests_.abandon();
    for (Link& link : links_) {
      if (link.marker != MPI_REQUEST_NULL) MPI_Request_free(&link.marker);
    }
  }
  if (!requests_.is_empty()) new std::pair(std::move(links_), std::move(unread_));
}

void MpiTransport::adapt_to(const Topology& topology) {
  fragment_for(topology.speeds.links);
  if (traffic_ != Traffic::kCollectives) return;
  most_outgoing_ = outgoing_for(pieces_in_flight(topology));
  if (topology.speeds.outruns_cores) fragment_for(0);
}

void MpiTransport::send(int peer, const Header& header, const Piece& payload) {
  const bool is_copied = !needs_buffer(header.bytes) && !payload.is_on_device;
  const size_t copied_bytes = is_copied ? header.bytes : 0;
  Link& link = links_[peer];
  if (link.latest_call != header.call) {
    // A peer that has reached that call has taken all that came before it.
    if (static_cast<int32_t>(link.latest_call_heard - link.latest_call) >= 0)
      link.backlog = link.marked = 0;
    link.latest_call = header.call;
    link.enclosed_run = 0;
  }
  link.enclosed_run += copied_bytes;
  if (traffic_ == Traffic::kCollectives) link.backlog += backlog_of(copied_bytes);
  // Envelopes all take one way, so where there may be two, only a call's first piece is enclosed.
  const bool may_take_two_ways = lanes_.is_relayed(peer) && link.enclosed_run > kLargestEnclosed;
  const bool is_enclosed =
      is_copied && link.enclosed_run <= kLongestEnclosedRun && !may_take_two_ways;

  InFlight& sent = link.outgoing.emplace_back();
  // This call then waits for the marker. Its own message may be taken only after a later send.
  if (is_enclosed && link.backlog > kLongestBacklog)
    track(std::exchange(link.marker, MPI_REQUEST_NULL), sent);
  // Device memory is slow to send in small parts.
  const Cover cover{header,
                    members_.rank(),
                    is_enclosed,
                    is_enclosed && post_marker_if_due(peer),
                    payload.is_on_device ? uint8_t{0} : tcp_links_,
                    static_cast<uint8_t>(is_enclosed ? 0 : link.payloads_sent++ % Cabling::kWays)};
  sent.envelope.reset(new std::byte[sizeof cover + copied_bytes]);
  std::memcpy(sent.envelope.get(), &cover, sizeof cover);
  const Span copy{sent.envelope.get() + sizeof cover, copied_bytes};
  std::copy_n(payload.bytes.data, copy.size, copy.data);

  track(lanes_.send_envelope(peer, {sent.envelope.get(), sizeof cover + is_enclosed * copy.size}),
        sent);
  if (!is_enclosed) {
    link.backlog = link.marked = 0;
    if (!may_take_two_ways) link.enclosed_run = 0;
    sent.message.payload = is_copied ? Piece{copy} : payload;
    const Spans parts = parts_of(cover, sent.message.payload);
    for (const MPI_Request request : lanes_.send_payload(peer, parts, cover.way, cover.links))
      track(request, sent);
  }
  // Behind one that is under way, a collective's message still counts for has_room().
  const bool counts = traffic_ == Traffic::kCollectives && link.outgoing.size() > 1;
  if (sent.requests == 0 && !counts) link.outgoing.pop_back();
}

// The marker leaves before its envelope, so that the receiver never has to wait for it.
bool MpiTransport::post_marker_if_due(int peer) {
  Link& link = links_[peer];
  if (link.backlog <= kLongestBacklog / 2) return false;
  if (!is_finished(link.marker)) return false;
  link.backlog -= std::exchange(link.marked, 0);
  if (link.backlog <= kLongestBacklog / 2) return false;
  std::vector<MPI_Request> requests = lanes_.send_payload(peer, {Span{}}, 0, 1);
  link.marker = requests.back();
  if (requests.size() > 1) MPI_Request_free(&requests[0]);
  link.marked = link.backlog;
  return true;
}

void MpiTransport::track(MPI_Request request, InFlight& message) {
  message.requests += requests_.add(request, &message);
}

const Message* MpiTransport::peek(int peer) {
  const std::deque<InFlight>& incoming = links_[peer].incoming;
  const bool is_here = !incoming.empty() && incoming[0].has_payload && incoming[0].requests == 0;
  return is_here ? &incoming[0].message : nullptr;
}

void MpiTransport::release(int peer) {
  Link& link = links_[peer];
  link.latest_call_heard = link.incoming.front().message.header.call;
  link.incoming.pop_front();
}

bool MpiTransport::progress(ReceiveBuffers& buffers) {
  relay::poll();
  bool moved = read_envelopes();
  moved |= requests_.test([](InFlight* message) { --message->requests; });
  sort_envelopes();
  for (int peer = 0; peer < members_.size(); ++peer) {
    std::deque<InFlight>& outgoing = links_[peer].outgoing;
    while (!outgoing.empty() && outgoing.front().requests == 0) outgoing.pop_front();
    moved |= ask_for_payloads(peer, buffers);
  }
  return moved;
}

// One at a time: a probe that finds nothing polls the network, which would delay this message.
bool MpiTransport::read_envelopes() {
  const auto found = lanes_.probe_for_envelope();
  if (!found) return false;
  const auto [source, bytes] = *found;
  InFlight& arriving = unread_.emplace_back(Unread{source, {}}).content;
  arriving.envelope.reset(new std::byte[bytes]);
  track(lanes_.receive_envelope(source, {arriving.envelope.get(), size_t(bytes)}), arriving);
  return true;
}

// A peer's envelopes all come by one source, and must not overtake each other.
void MpiTransport::sort_envelopes() {
  for (auto next = unread_.begin(); next != unread_.end();) {
    const auto is_alike = [&](const Unread& earlier) { return earlier.source == next->source; };
    if (next->content.requests || std::any_of(unread_.begin(), next, is_alike)) {
      ++next;
      continue;
    }
    const int sender = cover_of(next->content.envelope.get()).sender;
    links_.at(sender).incoming.push_back(std::move(next->content));
    next = unread_.erase(next);
  }
}

// In the order of the envelopes, which is the order in which MPI matches the payloads.
bool MpiTransport::ask_for_payloads(int peer, ReceiveBuffers& buffers) {
  std::deque<InFlight>& incoming = links_[peer].incoming;
  bool moved = false;
  for (size_t index = 0; index < std::min(incoming.size(), kPayloadsIncoming); ++index) {
    InFlight& arriving = incoming[index];
    if (arriving.has_payload) continue;
    const Cover cover = cover_of(arriving.envelope.get());
    const Header& header = arriving.message.header = cover.header;
    Piece& payload = arriving.message.payload;
    const auto receive = [&](const Spans& parts) {
      for (const MPI_Request request : lanes_.receive_payload(peer, parts, cover.way))
        track(request, arriving);
    };
    if (cover.is_enclosed) {
      if (cover.has_marker) receive({Span{}});
      payload = {{arriving.envelope.get() + sizeof cover, header.bytes}};
    } else {
      auto room = buffers.room_for(peer, header, index);
      if (!room) break;
      payload = std::move(*room);
      receive(parts_of(cover, payload));
    }
    arriving.has_payload = moved = true;
  }
  return moved;
}

}  // namespace pytorch_mpi
