// What the engine needs from whatever connects the ranks. Nothing here blocks, and peers are ranks
// in the group.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "core/base/memory.hpp"

namespace pytorch_mpi {

// Ranks compare this at start-up. Raise it with any change to what they send each other: headers,
// notices, greetings, shared memory, or which steps an algorithm takes.
constexpr uint32_t kWireProtocol = 10;

struct Header {
  uint32_t call;          // The number of the collective, or of the transfer, that it belongs to.
  uint32_t bytes : 31;    // Of the payload.
  uint32_t is_frame : 1;  // Whether that is compressed.
  std::array<std::byte, 32> label;  // The executor's business.

  template <typename Label>
  static Header with(uint32_t call, size_t bytes, const Label& label, bool is_frame = false) {
    static_assert(sizeof label <= sizeof Header::label);
    Header header{call, static_cast<uint32_t>(bytes), is_frame, {}};
    std::memcpy(header.label.data(), &label, sizeof label);
    return header;
  }
  template <typename Label>
  Label label_as() const {
    Label value;
    std::memcpy(&value, label.data(), sizeof value);
    return value;
  }
};

// Small messages leave without asking their receiver, until so much of them may be waiting there.
constexpr size_t kLongestBacklog = 4 << 20;
// What a message adds to that. Keeping even an empty one takes memory, in MPI or here.
constexpr size_t backlog_of(size_t payload_bytes) {
  return payload_bytes + 512;
}

struct Message {
  Header header;
  Piece payload;
  // Its memory now belongs to the receiver, who may refill it and offer it back once released.
  bool is_traded = false;
  // Its payload is still in the sender's memory, and only fetch() can read it.
  bool is_lent = false;
  bool was_taken_back = false;
};

// Supplies the memory for payloads, once their headers have said how long they are.
class ReceiveBuffers {
 public:
  // Empty for "not yet". The transport asks again, and that peer's later payloads wait. So many of
  // its `earlier` messages have yet to be released.
  virtual std::optional<Piece> room_for(int peer, const Header& header, size_t earlier) = 0;

 protected:
  ~ReceiveBuffers() = default;
};

// Messages between each two ranks, in order. A transport keeps no address that it has only
// borrowed, unless it can give it up in take_back(). So a failed call can return its tensors at
// once.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whether send() needs a piece of this size to have a buffer. Otherwise it makes a copy.
  virtual bool needs_buffer(size_t bytes) const = 0;
  virtual bool has_room(int peer) = 0;
  // In collectives, has_room() is true only once the buffer of the message so many before is free.
  virtual size_t most_outgoing() const { return 0; }
  virtual void send(int peer, const Header& header, const Piece& payload) = 0;
  virtual void offer(int peer, const Header& header, const Piece& payload) {
    send(peer, header, payload);
  }
  // Lets `peer` read these bytes where they are, until is_flushed(). Returns false if it cannot.
  virtual bool lend(int /*peer*/, const Header&, Span) { return false; }
  // Ends all loans for good. Their receivers still get the headers.
  virtual void take_back() {}
  // Whether all that was sent to `peer` gets there without more calls of progress().
  virtual bool is_flushed(int peer) const = 0;

  // The oldest message of `peer`, or null unless all of it is here. It lasts until release().
  virtual const Message* peek(int peer) = 0;
  // Copies that message's lent payload. Returns false if it was taken back, and throws
  // std::system_error if it cannot be read.
  virtual bool fetch(int /*peer*/, Span /*to*/) { return false; }
  virtual void release(int peer) = 0;

  // Moves what is in flight, and returns whether anything happened.
  virtual bool progress(ReceiveBuffers& buffers) = 0;
};

struct Notice {
  int peer;
  std::string content;
};

// The members of a group, and a slow way to reach them that nothing in a transport can hold up.
class Members {
 public:
  Members(std::vector<int> world_ranks, int rank)
      : world_ranks_(std::move(world_ranks)), rank_(rank) {}
  virtual ~Members() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(world_ranks_.size()); }
  const std::vector<int>& world_ranks() const { return world_ranks_; }
  int world_rank(int peer) const { return world_ranks_.at(peer); }

  // Whether that rank's program has ended. It starts nothing new from then on.
  virtual bool has_exited(int peer) = 0;
  virtual bool is_exiting() const { return false; }  // The same of this rank.
  virtual void notify(int peer, const std::string& content) = 0;
  virtual std::optional<Notice> next_notice() = 0;

 protected:
  const std::vector<int> world_ranks_;
  const int rank_;
};

}  // namespace pytorch_mpi
