#include "mpi/transport.hpp"

#include <climits>
#include <utility>

#include "core/base/call.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

using runtime::check;

// An enclosed payload starts here, where elements of any type are aligned.
constexpr size_t kHeaderRoom = 48;
static_assert(sizeof(Header) < kHeaderRoom && kHeaderRoom % kLargestElement == 0);
// The byte after the header says whether the payload is enclosed. Even an empty one may not be.
constexpr size_t kIsEnclosed = sizeof(Header);
constexpr size_t kHasMarker = kIsEnclosed + 1;
static_assert(kHasMarker < kHeaderRoom);

}  // namespace

MpiTransport::MpiTransport(MPI_Comm communicator, const Members& members,
                           std::vector<int> addresses, bool in_fragments, Traffic traffic)
    : communicator_(communicator),
      members_(members),
      addresses_(std::move(addresses)),
      fragment_bytes_(in_fragments ? kFragmentBytes : INT_MAX),
      traffic_(traffic),
      peer_of_world_rank_(session.size, -1),
      links_(members.size()) {
  for (int peer = 0; peer < members.size(); ++peer) {
    peer_of_world_rank_[members.world_rank(peer)] = peer;
  }
}

// After a failure, messages can still be in flight. MPI cannot take them back, so their buffers
// stay for the rest of the process.
MpiTransport::~MpiTransport() {
  if (const auto pass = session.gate.enter()) {
    for (MPI_Request& request : requests_) MPI_Request_free(&request);
    for (Link& link : links_) {
      if (link.marker != MPI_REQUEST_NULL) MPI_Request_free(&link.marker);
    }
  }
  if (!requests_.empty()) new std::vector<Link>(std::move(links_));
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
  const bool is_enclosed = is_copied && link.enclosed_run <= kLongestEnclosedRun;

  InFlight& sent = link.outgoing.emplace_back();
  // This call then waits for the marker. Its own message may be taken only after a later send.
  if (is_enclosed && link.backlog > kLongestBacklog)
    track(std::exchange(link.marker, MPI_REQUEST_NULL), sent);
  const bool has_marker = is_enclosed && post_marker_if_due(peer);
  sent.envelope.reset(new std::byte[kHeaderRoom + copied_bytes]);
  std::fill_n(sent.envelope.get(), kHeaderRoom, std::byte{0});
  std::memcpy(sent.envelope.get(), &header, sizeof header);
  sent.envelope[kIsEnclosed] = std::byte{is_enclosed};
  sent.envelope[kHasMarker] = std::byte{has_marker};
  std::copy_n(payload.bytes.data, copied_bytes, sent.envelope.get() + kHeaderRoom);

  const auto post = [&](Span bytes, int tag, bool is_synchronous) {
    const auto isend = is_synchronous ? MPI_Issend : MPI_Isend;
    MPI_Request request;
    check(isend(bytes.data, static_cast<int>(bytes.size), MPI_BYTE, members_.world_rank(peer), tag,
                communicator_, &request),
          is_synchronous ? "MPI_Issend" : "MPI_Isend");
    track(request, sent);
  };
  post({sent.envelope.get(), kHeaderRoom + (is_enclosed ? copied_bytes : 0)}, 2 * addresses_[peer],
       false);
  if (!is_enclosed) {
    link.enclosed_run = link.backlog = link.marked = 0;
    sent.message.payload =
        is_copied ? Piece{{sent.envelope.get() + kHeaderRoom, copied_bytes}} : payload;
    const Spans parts = fragments(header, sent.message.payload);
    for (const Span& part : parts) post(part, 2 * addresses_[peer] + 1, &part == &parts.back());
  }
  // Behind one that is under way, a collective's message still counts for has_room().
  const bool counts = traffic_ == Traffic::kCollectives && link.outgoing.size() > 1;
  if (sent.requests == 0 && !counts) link.outgoing.pop_back();
}

// The marker leaves before its envelope, so that the receiver never has to wait for it.
bool MpiTransport::post_marker_if_due(int peer) {
  Link& link = links_[peer];
  if (link.backlog <= kLongestBacklog / 2) return false;
  int is_done = 0;  // Also if there is none.
  check(MPI_Test(&link.marker, &is_done, MPI_STATUS_IGNORE), "MPI_Test");
  if (!is_done) return false;
  link.backlog -= std::exchange(link.marked, 0);
  if (link.backlog <= kLongestBacklog / 2) return false;
  check(MPI_Issend(nullptr, 0, MPI_BYTE, members_.world_rank(peer), 2 * addresses_[peer] + 1,
                   communicator_, &link.marker),
        "MPI_Issend");
  link.marked = link.backlog;
  return true;
}

Spans MpiTransport::fragments(const Header& header, const Piece& payload) const {
  const Span whole{payload.bytes.data, header.bytes};
  // Open MPI deals messages out to its links in turn, so two links need an even number, all alike.
  const size_t least = divide_up(whole.size, fragment_bytes_);
  Spans parts(least <= 1 ? 1 : least + least % 2);
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = whole.piece(i, divide_up(whole.size, parts.size()));
  return parts;
}

// A small message has usually gone, or come, as soon as it is posted.
void MpiTransport::track(MPI_Request request, InFlight& message) {
  int is_done = 0;
  check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "MPI_Test");
  if (is_done) return;
  requests_.push_back(request);
  owners_.push_back(&message);
  ++message.requests;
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
  bool moved = read_envelopes();
  moved |= test_requests();
  for (int peer = 0; peer < members_.size(); ++peer) {
    std::deque<InFlight>& outgoing = links_[peer].outgoing;
    while (!outgoing.empty() && outgoing.front().requests == 0) outgoing.pop_front();
    moved |= ask_for_payloads(peer, buffers);
  }
  return moved;
}

// One at a time: a probe that finds nothing polls the network, which would delay this message.
//
// Only this transport receives with its tag, so the receive gets the message that the probe saw.
// A request of MPI_Imrecv would crash MPI_Testsome in Open MPI 5.0.7 over UCX.
bool MpiTransport::read_envelopes() {
  const int tag = 2 * addresses_[members_.rank()];
  int has_arrived = 0, bytes = 0;
  MPI_Status status;
  check(MPI_Iprobe(MPI_ANY_SOURCE, tag, communicator_, &has_arrived, &status), "MPI_Iprobe");
  if (!has_arrived) return false;
  check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
  InFlight& arriving = links_.at(peer_of_world_rank_[status.MPI_SOURCE]).incoming.emplace_back();
  arriving.envelope.reset(new std::byte[bytes]);
  MPI_Request request;
  check(MPI_Irecv(arriving.envelope.get(), bytes, MPI_BYTE, status.MPI_SOURCE, tag, communicator_,
                  &request),
        "MPI_Irecv");
  track(request, arriving);
  return true;
}

bool MpiTransport::test_requests() {
  if (requests_.empty()) return false;
  int count = 0;
  finished_.resize(requests_.size());
  check(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, finished_.data(),
                     MPI_STATUSES_IGNORE),
        "MPI_Testsome");
  if (count <= 0) return false;
  for (int i = 0; i < count; ++i) --std::exchange(owners_[finished_[i]], nullptr)->requests;
  requests_.erase(std::remove(requests_.begin(), requests_.end(), MPI_REQUEST_NULL),
                  requests_.end());
  owners_.erase(std::remove(owners_.begin(), owners_.end(), nullptr), owners_.end());
  return true;
}

// In the order of the envelopes, which is the order in which MPI matches the payloads.
bool MpiTransport::ask_for_payloads(int peer, ReceiveBuffers& buffers) {
  std::deque<InFlight>& incoming = links_[peer].incoming;
  bool moved = false;
  for (size_t index = 0; index < std::min(incoming.size(), kPayloadsIncoming); ++index) {
    InFlight& arriving = incoming[index];
    if (arriving.has_payload) continue;
    if (arriving.requests) break;
    Header& header = arriving.message.header;
    Piece& payload = arriving.message.payload;
    std::memcpy(&header, arriving.envelope.get(), sizeof header);
    const auto receive = [&](Span part) {
      MPI_Request request;
      check(MPI_Irecv(part.data, static_cast<int>(part.size), MPI_BYTE, members_.world_rank(peer),
                      2 * addresses_[members_.rank()] + 1, communicator_, &request),
            "MPI_Irecv");
      track(request, arriving);
    };
    if (arriving.envelope[kIsEnclosed] == std::byte{true}) {
      if (arriving.envelope[kHasMarker] == std::byte{true}) receive({});
      payload = {{arriving.envelope.get() + kHeaderRoom, header.bytes}};
    } else {
      auto room = buffers.room_for(peer, header, index);
      if (!room) break;
      payload = std::move(*room);
      for (const Span part : fragments(header, payload)) receive(part);
    }
    arriving.has_payload = moved = true;
  }
  return moved;
}

}  // namespace pytorch_mpi
