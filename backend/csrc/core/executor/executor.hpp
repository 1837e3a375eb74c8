// Takes the steps of a group's collectives, one call at a time.
//
// It copies between the caller's spans and the transport itself, so once a call has finished or was
// abandoned, nothing uses those spans. After anything has thrown, the ranks are out of step:
// abandon the call, and make no further one.
#pragma once

#include <optional>

#include "core/executor/buffers.hpp"
#include "core/executor/call_check.hpp"
#include "core/executor/copies.hpp"
#include "core/executor/framing.hpp"

namespace pytorch_mpi {

class Executor final : private ReceiveBuffers {
 public:
  Executor(Members& members, Transport& transport, TypeNamer name_type,
           size_t window_bytes = kWindowBytes);

  // `call` must last until it has finished or was abandoned.
  void start(const Call& call, Schedule schedule, Clock::duration timeout);
  // Does all that needs no waiting for a peer, and returns whether anything moved.
  bool advance();
  bool is_finished() const;
  // For when the deadline says that checks are due. Throws if waiting on is in vain.
  void check(Deadline& deadline);
  void abandon();

  // The two parts of advance().
  bool step();
  bool progress() { return transport_.progress(*this); }

  size_t steps_taken() const { return steps_taken_; }
  bool waits_for_copies() const;
  size_t largest_piece() const;

  BytesSent sent;

 private:
  using Step = algorithms::Step;

  std::optional<Piece> room_for(int peer, const Header& header, size_t earlier) override;
  bool take(const Step& step);
  void hold(Piece piece, Span source);
  bool send(int peer, Step::Kind kind);
  bool await(int peer);
  bool receive(const Step& step);
  bool fetch(const Step& step);
  bool reduce(const Step& step, int first, int end);
  bool trade(const Step& step);
  bool append(int peer);
  void combine(Span output);
  bool agree();
  Coding coding() const { return {codec_, call_->word_bytes, call_->kernel.floats}; }
  bool is_apart(int peer) const { return schedule_.machine_map->are_apart(members_.rank(), peer); }
  const Message* next_message(int peer, size_t bytes);
  void release(int peer);
  std::vector<int> late_peers(bool has_timed_out);

  Members& members_;
  Transport& transport_;
  const size_t window_bytes_;
  Buffers buffers_;
  Framing framing_;
  CallCheck check_;
  size_t steps_taken_ = 0;

  const Call* call_ = nullptr;
  Schedule schedule_{};
  Codec codec_{};  // The ranks may agree to lose nothing. The steps stay, as a device expects them.
  MemoryLocation location_{};  // It has a device only if MPI gets that device's addresses.
  // Any other device's spans are staged by these.
  Copies* copies_ = nullptr;
  std::optional<HostDrivenCopies> host_driven_copies_;
  std::vector<size_t> released_;  // Of each peer's messages, in a call that has copies.
  bool is_step_brought_ = false;
  bool has_device_timed_out_ = false;
  size_t round_ = 0;
  bool has_more_rounds_ = false;
  algorithms::Steps steps_;
  size_t next_step_ = 0;
  Piece current_;
  Span loaded_;  // The span whose bytes the current piece has.
  // The current piece's frame, once one was tried. A frame is made once, and passed on as it came.
  std::optional<Piece> frame_;
  bool is_rounded_ = false;  // Whether the coder still has its planes.
  float largest_ = 0;        // Of what kMeasure has seen in this call.
  int peers_collected_ = 0;  // By the kReduce or kAgree under way.
  std::vector<const std::byte*> sources_;
  std::vector<Piece> held_sources_;
};

}  // namespace pytorch_mpi
