#include "algorithms/mailbox.hpp"

#include <algorithm>
#include <cstring>

namespace pytorch_mpi {
namespace {

constexpr size_t kLargestWhole = 16 << 10;
constexpr size_t kPiecesInFlight = 2;
// In each direction. It bounds the pinned memory, however many transfers are posted.
constexpr size_t kStagedStreams = 4;

bool accepts(const Transfer& receive, int sender, int tag) {
  return receive.tag == tag && (receive.peer == sender || receive.peer == Transfer::kAnySource);
}

std::exception_ptr too_large(size_t sent_bytes) {
  return std::make_exception_ptr(CommunicationError(
      "the message has " + std::to_string(sent_bytes) +
      " bytes, more than the receiving tensor. Give both the same size and type."));
}

}  // namespace

Mailbox::Header Mailbox::Envelope::header() const {
  Header header;
  std::memcpy(&header, content.data(), sizeof header);
  return header;
}

Mailbox::Mailbox(Communicator& communicator, size_t chunk_bytes)
    : communicator_(communicator),
      piece_bytes_(chunk_bytes),
      spare_for_sends_(kStagedStreams),
      spare_for_receives_(kStagedStreams) {}

void Mailbox::send(std::shared_ptr<Transfer> transfer) {
  unannounced_sends_.push_back(std::move(transfer));
}

void Mailbox::receive(std::shared_ptr<Transfer> transfer) {
  const auto envelope = std::find_if(
      unmatched_envelopes_.begin(), unmatched_envelopes_.end(),
      [&](const Envelope& other) { return accepts(*transfer, other.peer, other.header().tag); });
  if (envelope == unmatched_envelopes_.end()) {
    unmatched_receives_.push_back(std::move(transfer));
    return;
  }
  matches_.push_back({std::move(transfer), std::move(*envelope)});
  unmatched_envelopes_.erase(envelope);
}

bool Mailbox::withdraw(const Transfer& transfer) {
  const size_t before = unmatched_receives_.size();
  unmatched_receives_.remove_if([&](const auto& other) { return other.get() == &transfer; });
  return unmatched_receives_.size() < before;
}

bool Mailbox::poll(Transfers& ended) {
  const uint64_t events_before = events_;
  announce_ready_sends();
  retire_envelopes(ended);
  if (!is_idle()) read_envelopes(ended);
  serve_matches(ended);
  advance_streams(ended);
  return events_ != events_before;
}

void Mailbox::fail_all(const std::exception_ptr& error, Transfers& ended) {
  const auto fail = [&](const std::shared_ptr<Transfer>& transfer) {
    if (!transfer) return;
    transfer->error = error;
    ended.push_back(transfer);
  };
  for (const auto& transfer : unannounced_sends_) fail(transfer);
  for (const auto& transfer : unmatched_receives_) fail(transfer);
  for (const Stream& offer : offers_) fail(offer.transfer);
  for (const Stream& stream : streams_) fail(stream.transfer);
  for (const Match& match : matches_) fail(match.transfer);
  for (const EnvelopeInFlight& sent : outgoing_) fail(sent.ends);
}

bool Mailbox::is_idle() const {
  return unannounced_sends_.empty() && offers_.empty() && unmatched_receives_.empty() &&
         matches_.empty() && streams_.empty() && outgoing_.empty() && !incoming_;
}

void Mailbox::post(int peer, Header header, std::shared_ptr<Transfer> whole) {
  std::vector<std::byte> content(sizeof header + (whole ? whole->bytes : 0));
  std::memcpy(content.data(), &header, sizeof header);
  if (whole && whole->bytes) {
    const Span data = whole->open();
    if (DeviceMemory* device = whole->device()) {
      device->download(content.data() + sizeof header, data);
    } else {
      std::memcpy(content.data() + sizeof header, data.data, data.size);
    }
  }
  Request request = communicator_.send(content.data(), content.size(), peer, tags::kEnvelope);
  outgoing_.push_back({{peer, std::move(content)}, std::move(request), std::move(whole)});
  ++events_;
}

// In the order of the calls, which is the order in which they must match.
void Mailbox::announce_ready_sends() {
  while (!unannounced_sends_.empty() && unannounced_sends_.front()->is_ready()) {
    const std::shared_ptr<Transfer>& transfer = unannounced_sends_.front();
    if (transfer->bytes <= std::min(kLargestWhole, piece_bytes_)) {
      post(transfer->peer, {Kind::kWhole, transfer->tag, 0, transfer->bytes}, transfer);
    } else {
      post(transfer->peer, {Kind::kOffer, transfer->tag, next_id_, transfer->bytes});
      offers_.push_back({transfer, true, next_id_++, transfer->bytes});
    }
    unannounced_sends_.pop_front();
  }
}

void Mailbox::retire_envelopes(Transfers& ended) {
  outgoing_.remove_if([&](EnvelopeInFlight& sent) {
    if (!sent.request->is_done()) return false;
    if (sent.ends) ended.push_back(std::move(sent.ends));
    ++events_;
    return true;
  });
}

// Stops at a match, so that a fast sender cannot keep this rank reading.
void Mailbox::read_envelopes(Transfers& ended) {
  const size_t matches_before = matches_.size();
  while (matches_.size() == matches_before) {
    if (!incoming_) {
      const auto arrival = communicator_.probe(tags::kEnvelope);
      if (!arrival) return;
      std::vector<std::byte> content(arrival->bytes);
      Request request =
          communicator_.receive(content.data(), content.size(), arrival->peer, tags::kEnvelope);
      incoming_.emplace(
          EnvelopeInFlight{{arrival->peer, std::move(content)}, std::move(request), nullptr});
    }
    if (!incoming_->request->is_done()) return;
    handle(std::move(incoming_->envelope), ended);
    incoming_.reset();
    ++events_;
  }
}

void Mailbox::handle(Envelope envelope, Transfers& ended) {
  const Header header = envelope.header();
  if (header.kind == Kind::kAccept || header.kind == Kind::kRefuse) {
    const auto offer = std::find_if(offers_.begin(), offers_.end(),
                                    [&](const Stream& other) { return other.id == header.id; });
    if (offer == offers_.end()) throw CommunicationError("a peer answered an unknown offer.");
    if (header.kind == Kind::kAccept) {
      offer->transfer->is_matched = true;
      streams_.splice(streams_.end(), offers_, offer);
    } else {
      offer->transfer->error = too_large(offer->bytes);
      ended.push_back(std::move(offer->transfer));
      offers_.erase(offer);
    }
    return;
  }
  const auto receive =
      std::find_if(unmatched_receives_.begin(), unmatched_receives_.end(),
                   [&](const auto& other) { return accepts(*other, envelope.peer, header.tag); });
  if (receive == unmatched_receives_.end()) {
    unmatched_envelopes_.push_back(std::move(envelope));
    return;
  }
  matches_.push_back({std::move(*receive), std::move(envelope)});
  unmatched_receives_.erase(receive);
}

void Mailbox::serve_matches(Transfers& ended) {
  for (auto match = matches_.begin(); match != matches_.end();) {
    Transfer& transfer = *match->transfer;
    transfer.is_matched = true;
    if (!transfer.is_ready()) {
      ++match;
      continue;
    }
    const Header header = match->envelope.header();
    transfer.peer = match->envelope.peer;
    if (header.bytes > transfer.bytes) {
      if (header.kind == Kind::kOffer) post(transfer.peer, {Kind::kRefuse, 0, header.id, 0});
      transfer.error = too_large(header.bytes);
    } else if (header.kind == Kind::kOffer) {
      streams_.push_back({std::move(match->transfer), false, header.id, header.bytes});
    } else if (header.bytes) {
      const Span data = transfer.open().slice(0, header.bytes);
      const std::byte* content = match->envelope.content.data() + sizeof header;
      if (DeviceMemory* device = transfer.device()) {
        device->upload(data, content);
      } else {
        std::memcpy(data.data, content, data.size);
      }
      transfer.close();
    }
    if (match->transfer) ended.push_back(std::move(match->transfer));
    match = matches_.erase(match);
    ++events_;
  }
}

// A receiver accepts only when it has its slots, so a sender that holds slots can always finish.
bool Mailbox::start(Stream& stream) {
  Transfer& transfer = *stream.transfer;
  if (DeviceMemory* staged = staged_device(transfer.device())) {
    auto& spare = stream.is_send ? spare_for_sends_ : spare_for_receives_;
    if (spare.empty()) return false;
    stream.scratch = std::move(spare.back());
    spare.pop_back();
    stream.slots = stream.scratch->reserve(kPiecesInFlight * piece_bytes_, staged);
  }
  stream.data = transfer.open().slice(0, stream.bytes);
  if (!stream.is_send) post(transfer.peer, {Kind::kAccept, 0, stream.id, 0});
  return true;
}

// Returns true when the last piece has gone or come.
bool Mailbox::move_pieces(Stream& stream) {
  Transfer& transfer = *stream.transfer;
  DeviceMemory* staged = staged_device(transfer.device());
  const auto slot = [&](size_t index) {
    return stream.slots + index % kPiecesInFlight * piece_bytes_;
  };
  while (!stream.in_flight.empty() && stream.in_flight.front().is_done()) {
    stream.in_flight.pop_front();
    const size_t index = transfer.pieces_moved++;
    if (staged && !stream.is_send) {
      staged->upload(stream.data->piece(index, piece_bytes_), slot(index));
    }
    ++events_;
  }

  const size_t pieces = divide_up(stream.bytes, piece_bytes_);
  const int tag = tags::kFirstPayload + stream.id % (runtime::largest_tag() - tags::kFirstPayload);
  while (stream.in_flight.size() < kPiecesInFlight && stream.pieces_posted < pieces) {
    const size_t index = stream.pieces_posted++;
    const Span piece = stream.data->piece(index, piece_bytes_);
    std::byte* place = staged ? slot(index) : piece.data;
    if (staged && stream.is_send) staged->download(place, piece);
    stream.in_flight.push_back(stream.is_send
                                   ? communicator_.send(place, piece.size, transfer.peer, tag)
                                   : communicator_.receive(place, piece.size, transfer.peer, tag));
  }
  return stream.in_flight.empty();
}

void Mailbox::advance_streams(Transfers& ended) {
  for (auto stream = streams_.begin(); stream != streams_.end();) {
    bool finished = false;
    if (stream->data || start(*stream)) {
      DeviceMemory* device = stream->transfer->device();
      if (device && device->is_direct()) {
        device->with_device([&] { finished = move_pieces(*stream); });
      } else {
        finished = move_pieces(*stream);
      }
    }
    if (!finished) {
      ++stream;
      continue;
    }
    stream->transfer->close();
    if (stream->scratch) {
      auto& spare = stream->is_send ? spare_for_sends_ : spare_for_receives_;
      spare.push_back(std::move(*stream->scratch));
    }
    ended.push_back(std::move(stream->transfer));
    stream = streams_.erase(stream);
  }
}

}  // namespace pytorch_mpi
