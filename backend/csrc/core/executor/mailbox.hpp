// Executes sends and receives, which unlike collectives are many at a time and match by tag.
//
// A small tensor travels *whole*, on credit. A larger one is *offered*, and follows in pieces once
// the receiver has *accepted* it. As with collectives, the transport sees only copies. So a
// transfer that has ended, however it did, has no more use for its tensor.
#pragma once

#include <deque>
#include <exception>
#include <optional>
#include <utility>

#include "core/base/call.hpp"
#include "core/executor/credit.hpp"
#include "core/executor/framing.hpp"
#include "core/executor/matching.hpp"

namespace pytorch_mpi {

// One send or receive.
struct PointToPoint {
  // Plain bytes may meet any other type.
  static constexpr uint8_t kBytes = 0;

  bool is_send;
  int peer;  // A receive may have kAnySource, which its sender then replaces.
  int tag;
  size_t bytes;
  uint8_t type;
  Clock::duration timeout;
  // The memory is asked for only once there is a match, and closed once a receive has filled it.
  std::function<Span()> open;
  std::function<void()> close{};
  std::shared_ptr<DeviceMemory> device{};
  Coding coding{};            // Of a send's pieces. Its codec is chosen for it.
  bool takes_shorter = true;  // Whether a shorter message may fill a receive's front.
};

// A send or receive that is under way.
class Transfer : public PointToPoint {
 public:
  // Its memory may be used once `may_start`, which may be empty.
  Transfer(PointToPoint operation, IsDone may_start)
      : PointToPoint(std::move(operation)), asked_peer(peer), may_start_(std::move(may_start)) {}

  bool is_ready() { return !(awaits_device = may_start_ && !may_start_()); }

  const int asked_peer;
  bool awaits_device = false;
  size_t bytes_moved = 0;
  std::exception_ptr error;

 private:
  friend class Mailbox;
  enum class State { kUnannounced, kOffered, kUnmatched, kMatched, kMoving, kEnded };

  const IsDone may_start_;
  State state_ = State::kUnannounced;
  uint64_t order_ = 0;
  uint32_t id_ = 0;  // The sender's number for it.
  size_t message_bytes_ = 0;
  std::optional<Span> data_;
  size_t bytes_copied_ = 0;  // Of a send, whose device runs ahead of the link.
  IsDone latest_copy_;
};

// Not thread-safe. Nothing waits for a peer: poll() moves whatever can move.
class Mailbox final : private ReceiveBuffers {
 public:
  using Pointer = std::shared_ptr<Transfer>;

  Mailbox(Members& members, Transport& transport, size_t piece_bytes, TypeNamer name_type);

  void post(Pointer transfer);
  // Returns whether anything happened.
  bool poll();
  // For when the deadline says that checks are due. If waiting on is in vain, it cancels
  // `transfer`.
  void check(const Pointer& transfer, Deadline& deadline);
  // Ends it with `error`, unless it has ended, and takes back what the peer has not used.
  void cancel(const Pointer& transfer, std::exception_ptr error);
  // Ends every transfer with `error`. Make no further call but take_ended().
  void fail_all(const std::exception_ptr& error);

  std::vector<Pointer> take_ended() { return std::exchange(ended_, {}); }
  bool is_idle() const;

  BytesSent sent;

 private:
  using State = Transfer::State;
  // The numbers are part of the wire protocol.
  enum class Kind : int32_t {
    kWhole,
    kOffer,
    kAccept,
    kPiece,
    kLastPiece,
    kMisfit,
    kSenderLeft,
    kReceiverLeft,
    kAskCredit,
    kCredit
  };
  struct Label {
    Kind kind;
    int32_t tag;
    uint64_t bytes;
    uint64_t type;
  };
  // A whole message or an offer.
  struct Announcement {
    int peer;
    uint32_t id;
    uint64_t order;
    Label label;
    std::vector<std::byte> content;
  };
  struct Match {
    Pointer receive;
    Announcement announcement;
  };
  struct NextPiece {
    Pointer send;
    Arriving copy;
  };
  struct Link {
    std::deque<Header> replies;
    std::deque<Pointer> unannounced;  // In the order of the calls, in which they must match.
    std::deque<Pointer> accepted;     // They take turns.
    std::deque<NextPiece> next_pieces;
    std::map<uint32_t, Pointer> offered;  // Also the accepted ones.
    std::map<uint32_t, Pointer> receiving;
    std::map<uint32_t, std::pair<int, uint64_t>> unmatched_offers;  // Their tags and orders.
    Credit credit;
    size_t credit_owed = 0;  // For the peer's whole messages that have been received.
    bool is_asked_for_credit = false;
  };

  std::optional<Piece> room_for(int peer, const Header& header, size_t earlier) override;
  MemoryLocation location_of(Transfer& transfer) const;
  Span piece_of(Transfer& transfer, size_t offset);
  bool read_messages();
  void read_backlog();
  void move_everything();
  void send_next(int peer);
  bool travels_whole(const Transfer& send) const;
  void announce(const Pointer& send);
  void copy_next_pieces(int peer);
  void send_piece(const Pointer& send, const Piece& piece);
  void handle(int peer, const Message& message);
  void receive_piece(int peer, const Message& message);
  void forget_offer(int peer, uint32_t id);
  void match_announcement(Announcement announcement);
  void match_receive(Pointer receive);
  void serve(Match match);
  void reply(int peer, Kind kind, uint32_t id, const Transfer& transfer);
  static Header about_credit(Kind kind, size_t bytes);
  static Label label_of(Kind kind, const Transfer& transfer);
  std::string misfit(const Label& send, const Label& receive, bool takes_shorter) const;
  void withdraw(const Pointer& transfer);
  void end(const Pointer& transfer, const std::string& error = "");
  void finish_copies(Transfer& transfer);
  bool has_peer_exited(int peer);

  Members& members_;
  Transport& transport_;
  Buffers buffers_;
  Framing framing_;
  const size_t piece_bytes_;
  const TypeNamer name_type_;
  uint64_t next_order_ = 0;
  uint64_t events_ = 0;
  Clock::time_point backlog_read_at_{};
  std::map<uint64_t, Pointer> under_way_;  // By order.
  std::vector<Link> links_;
  Unmatched<Pointer> unmatched_receives_;
  Unmatched<Announcement> unmatched_announcements_;
  std::deque<Match> matches_;  // They wait for their devices.
  std::vector<Pointer> ended_;
  std::shared_ptr<DeviceMemory> direct_device_;
};

}  // namespace pytorch_mpi
