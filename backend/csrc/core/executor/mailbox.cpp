#include "core/executor/mailbox.hpp"

namespace pytorch_mpi {
namespace {

constexpr size_t kLargestWhole = 16 << 10;
// For each peer, so that a device copies while the link is busy.
constexpr size_t kPiecesCopiedAhead = 2;
constexpr Duration kBacklogReadEvery{100};

template <typename Map>
typename Map::mapped_type find(const Map& map, uint32_t id) {
  const auto found = map.find(id);
  return found == map.end() ? nullptr : found->second;
}

}  // namespace

Mailbox::Mailbox(Members& members, Transport& transport, size_t piece_bytes, TypeNamer name_type)
    : members_(members),
      transport_(transport),
      buffers_([this] { transport_.progress(*this); }),
      framing_(members, buffers_),
      piece_bytes_(piece_bytes),
      name_type_(name_type),
      links_(members.size()) {}

void Mailbox::post(Pointer transfer) {
  transfer->order_ = next_order_++;
  under_way_.emplace(transfer->order_, transfer);
  if (location_of(*transfer).stays_on_device) direct_device_ = transfer->device;
  if (!transfer->is_send) return match_receive(std::move(transfer));
  transfer->id_ = transfer->order_;
  transfer->message_bytes_ = transfer->bytes;
  links_[transfer->peer].unannounced.push_back(std::move(transfer));
}

bool Mailbox::poll() {
  const uint64_t events_before = events_;
  direct_device_ ? direct_device_->with_device([&] { move_everything(); }) : move_everything();
  if (direct_device_ && is_idle()) direct_device_.reset();
  return events_ != events_before;
}

// Returns whether anything was announced.
bool Mailbox::read_messages() {
  const uint64_t order_before = next_order_;
  events_ += transport_.progress(*this);
  for (int peer = 0; peer < members_.size(); ++peer) {
    for (const Message* message; (message = transport_.peek(peer)); ++events_) {
      handle(peer, *message);
      transport_.release(peer);
    }
  }
  return next_order_ != order_before;
}

// A request for credit waits behind its sender's backlog, and a slow receiver must find it in time.
// MPI may need a second poll to show what the first has read.
void Mailbox::read_backlog() {
  const auto now = Clock::now();
  if (now - backlog_read_at_ < kBacklogReadEvery) return;
  for (int idle_polls = 0; idle_polls < 3;) idle_polls = read_messages() ? 0 : idle_polls + 1;
  backlog_read_at_ = now;
}

void Mailbox::move_everything() {
  if (read_messages()) read_backlog();
  for (size_t left = matches_.size(); left > 0; --left) {
    const bool is_ready = matches_.front().receive->is_ready();
    Match match = std::move(matches_.front());
    matches_.pop_front();
    is_ready ? serve(std::move(match)) : matches_.push_back(std::move(match));
    events_ += is_ready;
  }
  for (int peer = 0; peer < members_.size(); ++peer) send_next(peer);
}

bool Mailbox::is_idle() const {
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (!links_[peer].replies.empty() || !transport_.is_flushed(peer)) return false;
  }
  return under_way_.empty();
}

MemoryLocation Mailbox::location_of(Transfer& transfer) const {
  DeviceMemory* device = transfer.device.get();
  return {device, device && device->is_direct(), transfer.timeout};
}

std::optional<Piece> Mailbox::room_for(int peer, const Header& header, size_t) {
  const bool is_piece = header.label_as<Label>().kind != Kind::kWhole && !header.is_frame;
  const Pointer receive = is_piece ? find(links_[peer].receiving, header.call) : nullptr;
  return buffers_.take(header.bytes, receive ? location_of(*receive) : MemoryLocation{});
}

Span Mailbox::piece_of(Transfer& transfer, size_t offset) {
  if (!transfer.data_) transfer.data_ = transfer.open().slice(0, transfer.message_bytes_);
  return transfer.data_->slice(offset, piece_bytes_);
}

// Transfers that were withdrawn stay in the two queues until their turn.
void Mailbox::send_next(int peer) {
  Link& link = links_[peer];
  if (!link.unannounced.empty() && link.credit.should_ask())
    link.replies.push_back(about_credit(Kind::kAskCredit, 0));
  if (link.is_asked_for_credit && link.credit_owed) {
    link.is_asked_for_credit = false;
    link.replies.push_back(about_credit(Kind::kCredit, std::exchange(link.credit_owed, 0)));
  }
  for (; !link.replies.empty() && transport_.has_room(peer); ++events_) {
    transport_.send(peer, link.replies.front(), {});
    link.replies.pop_front();
  }
  for (; !link.unannounced.empty() && link.replies.empty(); link.unannounced.pop_front()) {
    const Pointer& send = link.unannounced.front();
    if (send->state_ == State::kEnded) continue;
    if (!transport_.has_room(peer) || !send->is_ready()) break;
    // A receiver gives up on a rank that has exited sooner than a loan comes.
    const bool needs_credit = travels_whole(*send) && !members_.is_exiting();
    if (needs_credit && !link.credit.spend(backlog_of(send->bytes))) break;
    announce(send);
  }
  // A few at a time, so that one long tensor does not keep the other transfers waiting.
  for (int pieces = 0; pieces < 4; ++pieces, link.next_pieces.pop_front()) {
    copy_next_pieces(peer);
    if (link.next_pieces.empty()) return;
    const auto& [send, copy] = link.next_pieces.front();
    if (send->state_ == State::kEnded) continue;
    if (!transport_.has_room(peer) || (copy.is_done && !copy.is_done())) return;
    send_piece(send, copy.piece);
  }
}

void Mailbox::copy_next_pieces(int peer) {
  Link& link = links_[peer];
  for (; !link.accepted.empty(); link.accepted.pop_front()) {
    const Pointer send = link.accepted.front();
    if (send->state_ == State::kEnded) continue;
    const size_t ahead = send->device ? kPiecesCopiedAhead : transport_.has_room(peer);
    if (link.next_pieces.size() >= ahead) return;
    ++events_;
    const Span piece = piece_of(*send, send->bytes_copied_);
    link.next_pieces.push_back({send, buffers_.start_copy_out(piece, location_of(*send))});
    send->latest_copy_ = link.next_pieces.back().copy.is_done;
    if ((send->bytes_copied_ += piece.size) < send->bytes) link.accepted.push_back(send);
  }
}

bool Mailbox::travels_whole(const Transfer& send) const {
  return send.bytes <= std::min(kLargestWhole, piece_bytes_);
}

void Mailbox::announce(const Pointer& send) {
  ++events_;
  if (!travels_whole(*send)) {
    const Label label = label_of(Kind::kOffer, *send);
    transport_.send(send->peer, Header::with(send->id_, 0, label), {});
    links_[send->peer].offered.emplace(send->id_, send);
    send->state_ = State::kOffered;
    return;
  }
  const MemoryLocation on_host{send->device.get(), false, send->timeout};
  const Piece piece = send->bytes ? buffers_.copy_out(piece_of(*send, 0), on_host) : Piece{};
  const Label label = label_of(Kind::kWhole, *send);
  sent.add(send->bytes, send->bytes);
  transport_.send(send->peer, Header::with(send->id_, send->bytes, label), piece);
  end(send);
}

void Mailbox::send_piece(const Pointer& send, const Piece& piece) {
  ++events_;
  const bool is_last = (send->bytes_moved += piece.bytes.size) == send->bytes;
  const Label label = label_of(is_last ? Kind::kLastPiece : Kind::kPiece, *send);
  const Piece frame =
      send->coding.codec == Codec::kNone ? Piece{} : framing_.encode(piece, send->coding);
  const bool is_frame = frame.buffer != nullptr;
  const Piece& payload = is_frame ? frame : piece;
  sent.add(piece.bytes.size, payload.bytes.size);
  transport_.send(send->peer, Header::with(send->id_, payload.bytes.size, label, is_frame),
                  payload);
  if (!is_last) return;
  links_[send->peer].offered.erase(send->id_);
  end(send);
}

// A message about a transfer that this rank has withdrawn is dropped.
void Mailbox::handle(int peer, const Message& message) {
  const Label label = message.header.label_as<Label>();
  const uint32_t id = message.header.call;
  if (label.kind == Kind::kWhole || label.kind == Kind::kOffer) {
    const Span content = message.payload.bytes;
    return match_announcement(
        {peer, id, next_order_++, label, {content.data, content.data + content.size}});
  }
  if (label.kind == Kind::kLastPiece && !links_[peer].receiving.count(id)) {
    // Its sender takes it for delivered, so the next receive must not take the message after it.
    return match_announcement({peer, id, next_order_++, label, {}});
  }
  if (label.kind == Kind::kPiece || label.kind == Kind::kLastPiece)
    return receive_piece(peer, message);
  if (label.kind == Kind::kSenderLeft) return forget_offer(peer, id);

  Link& link = links_[peer];
  if (label.kind == Kind::kCredit) return link.credit.receive(label.bytes);
  if (label.kind == Kind::kAskCredit) {
    link.is_asked_for_credit = true;
    return;
  }
  const Pointer send = find(link.offered, id);
  if (!send) return;
  if (label.kind == Kind::kAccept) {
    send->state_ = State::kMoving;
    link.accepted.push_back(send);
    return;
  }
  link.offered.erase(id);
  end(send, label.kind == Kind::kMisfit ? misfit(label_of(Kind::kOffer, *send), label, false)
                                        : "the receiver gave up.");
}

void Mailbox::receive_piece(int peer, const Message& message) {
  const Pointer receive = find(links_[peer].receiving, message.header.call);
  if (!receive) return;
  const Span piece = piece_of(*receive, receive->bytes_moved);
  if (piece.size != framing_.piece_bytes_in(peer, message))
    throw CommunicationError("a piece has the wrong size.");
  // On the direct path, a plain piece's copy could overtake the upload of a frame's.
  if (location_of(*receive).stays_on_device) finish_copies(*receive);
  receive->latest_copy_ = framing_.unpack(peer, message, {}, piece, location_of(*receive)).is_done;
  if ((receive->bytes_moved += piece.size) < receive->message_bytes_) return;
  links_[peer].receiving.erase(receive->id_);
  finish_copies(*receive);
  if (receive->close) receive->close();
  end(receive);
}

// A receive that has got nothing yet goes back to waiting, so a send that is tried again arrives
// exactly once.
void Mailbox::forget_offer(int peer, uint32_t id) {
  Link& link = links_[peer];
  if (const auto offer = link.unmatched_offers.extract(id)) {
    return unmatched_announcements_.remove(offer.mapped().first, peer, offer.mapped().second);
  }
  Pointer receive = find(link.receiving, id);
  link.receiving.erase(id);
  const auto match = std::find_if(matches_.begin(), matches_.end(), [&](const Match& other) {
    return other.announcement.peer == peer && other.announcement.id == id;
  });
  if (match != matches_.end()) {
    receive = std::move(match->receive);
    matches_.erase(match);
  }
  if (!receive) return;
  if (receive->bytes_moved) return end(receive, "the sender gave up part of the way through.");
  match_receive(std::move(receive));
}

void Mailbox::match_announcement(Announcement announcement) {
  const auto [peer, tag, order] =
      std::tuple(announcement.peer, announcement.label.tag, announcement.order);
  if (auto receive = unmatched_receives_.take(tag, peer)) {
    (*receive)->state_ = State::kMatched;
    matches_.push_back({std::move(*receive), std::move(announcement)});
    return;
  }
  if (announcement.label.kind == Kind::kOffer) {
    links_[peer].unmatched_offers.emplace(announcement.id, std::pair(tag, order));
  }
  unmatched_announcements_.add(tag, peer, order, std::move(announcement));
}

void Mailbox::match_receive(Pointer receive) {
  Transfer& transfer = *receive;
  transfer.peer = transfer.asked_peer;
  auto announcement = unmatched_announcements_.take(transfer.tag, transfer.asked_peer);
  transfer.state_ = announcement ? State::kMatched : State::kUnmatched;
  if (!announcement) {
    unmatched_receives_.add(transfer.tag, transfer.asked_peer, transfer.order_, std::move(receive));
    return;
  }
  links_[announcement->peer].unmatched_offers.erase(announcement->id);
  matches_.push_back({std::move(receive), std::move(*announcement)});
}

void Mailbox::serve(Match match) {
  auto& [receive, announcement] = match;
  const bool is_offer = announcement.label.kind == Kind::kOffer;
  receive->peer = announcement.peer;
  receive->id_ = announcement.id;
  receive->message_bytes_ = announcement.label.bytes;
  if (announcement.label.kind == Kind::kWhole)
    links_[announcement.peer].credit_owed += backlog_of(announcement.label.bytes);
  if (announcement.label.kind == Kind::kLastPiece) {
    return end(receive, "the message was lost when an earlier receive gave up on it.");
  }
  const std::string error =
      misfit(announcement.label, label_of(Kind::kAccept, *receive), receive->takes_shorter);
  if (!error.empty()) {
    if (is_offer) reply(announcement.peer, Kind::kMisfit, announcement.id, *receive);
    return end(receive, error);
  }
  if (is_offer) {
    receive->state_ = State::kMoving;
    links_[announcement.peer].receiving.emplace(announcement.id, receive);
    return reply(announcement.peer, Kind::kAccept, announcement.id, *receive);
  }
  const Span content{announcement.content.data(), announcement.content.size()};
  if (content.size) {
    buffers_.copy_in(piece_of(*receive, 0), {content}, location_of(*receive));
    if (receive->close) receive->close();
  }
  end(receive);
}

void Mailbox::reply(int peer, Kind kind, uint32_t id, const Transfer& transfer) {
  links_[peer].replies.push_back(Header::with(id, 0, label_of(kind, transfer)));
}

Header Mailbox::about_credit(Kind kind, size_t bytes) {
  return Header::with(0, 0, Label{kind, 0, bytes, 0});
}

Mailbox::Label Mailbox::label_of(Kind kind, const Transfer& transfer) {
  return {kind, transfer.tag, transfer.bytes, transfer.type};
}

// Empty if they fit.
std::string Mailbox::misfit(const Label& send, const Label& receive, bool takes_shorter) const {
  const char* remedy = " Give both the same size and type.";
  if (send.bytes > receive.bytes || (send.bytes < receive.bytes && !takes_shorter)) {
    return "the message has " + std::to_string(send.bytes) + " bytes, " +
           (send.bytes > receive.bytes ? "more" : "fewer") + " than the receiving tensor's " +
           std::to_string(receive.bytes) + "." + remedy;
  }
  if (send.type == receive.type || send.bytes == 0 || send.type == Transfer::kBytes ||
      receive.type == Transfer::kBytes)
    return "";
  return "the message is of " + name_type_(send.type) + ", and the receiving tensor of " +
         name_type_(receive.type) + "." + remedy;
}

void Mailbox::check(const Pointer& transfer, Deadline& deadline) {
  const int peer = transfer->peer;
  // Once matched, it finishes even if the peer's program has ended.
  const bool is_matched = transfer->state_ == State::kMatched || transfer->state_ == State::kMoving;
  if (deadline.has_passed()) {
    const TimeoutError error(
        deadline.timed_out() + ". Check that the peer makes the matching call, or raise timeout=.",
        peer == kAnySource ? std::vector<int>{} : std::vector{members_.world_rank(peer)});
    cancel(transfer, std::make_exception_ptr(error));
  } else if (!is_matched && has_peer_exited(peer) && deadline.is_grace_over()) {
    cancel(transfer, failure("the peer exited without making the matching call."));
  }
}

void Mailbox::cancel(const Pointer& transfer, std::exception_ptr error) {
  if (transfer->state_ == State::kEnded) return;
  withdraw(transfer);
  transfer->error = std::move(error);
  end(transfer);
  if (transfer->peer != kAnySource) send_next(transfer->peer);
}

void Mailbox::withdraw(const Pointer& transfer) {
  const int peer = transfer->peer;
  if (transfer->is_send) {
    if (links_[peer].offered.erase(transfer->id_))
      reply(peer, Kind::kSenderLeft, transfer->id_, *transfer);
  } else if (transfer->state_ == State::kUnmatched) {
    unmatched_receives_.remove(transfer->tag, transfer->asked_peer, transfer->order_);
  } else if (transfer->state_ == State::kMoving) {
    links_[peer].receiving.erase(transfer->id_);
    reply(peer, Kind::kReceiverLeft, transfer->id_, *transfer);
  } else {
    const auto match = std::find_if(matches_.begin(), matches_.end(),
                                    [&](const Match& other) { return other.receive == transfer; });
    Announcement announcement = std::move(match->announcement);
    matches_.erase(match);
    match_announcement(std::move(announcement));
  }
}

void Mailbox::end(const Pointer& transfer, const std::string& error) {
  finish_copies(*transfer);
  if (!error.empty()) transfer->error = failure(error);
  transfer->state_ = State::kEnded;
  ended_.push_back(transfer);
  under_way_.erase(transfer->order_);
}

void Mailbox::finish_copies(Transfer& transfer) {
  buffers_.await(std::exchange(transfer.latest_copy_, {}), transfer.timeout);
}

void Mailbox::fail_all(const std::exception_ptr& error) {
  while (!under_way_.empty()) {
    const Pointer transfer = under_way_.begin()->second;
    transfer->error = error;
    transfer->latest_copy_ = {};
    end(transfer);
  }
  // A transfer may own this mailbox.
  links_.clear();
  matches_.clear();
  unmatched_receives_ = {};
}

bool Mailbox::has_peer_exited(int peer) {
  if (peer != kAnySource) return members_.has_exited(peer);
  for (int other = 0; other < members_.size(); ++other) {
    if (other != members_.rank() && !members_.has_exited(other)) return false;
  }
  return members_.size() > 1;
}

}  // namespace pytorch_mpi
