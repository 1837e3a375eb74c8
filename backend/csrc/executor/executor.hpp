// Takes the steps of a group's collectives, one call at a time.
//
// It copies between the caller's spans and the transport itself, so once it has returned or thrown,
// nothing uses those spans. After it has thrown, the ranks are out of step: make no further call.
#pragma once

#include <optional>

#include "executor/buffers.hpp"
#include "executor/call_check.hpp"
#include "executor/copies.hpp"
#include "executor/framing.hpp"

namespace pytorch_mpi {

class Executor final : private Landing {
 public:
  Executor(Members& members, Transport& transport, TypeNamer name_type,
           size_t window_bytes = kWindowBytes);

  // A call is start(), and then finish(), which waits. `call` must last until then.
  void start(const Call& call, Choice choice, Clock::duration timeout);
  void finish();
  // Takes one step if that needs no waiting for a peer, and returns whether it did.
  bool step();
  bool is_finished() const;
  bool progress() { return transport_.progress(*this); }

  // As await_device(), but it can be cancelled.
  void wait_for_device(const IsDone& has_caught_up, Clock::duration timeout);
  // From any thread. Makes every call, now or later, throw.
  void abort() { aborted_ = true; }
  // It only helps to tell waiting from transferring.
  void set_link_rate(double bytes_per_second) { link_rate_ = bytes_per_second; }

 private:
  using Step = algorithms::Step;

  std::optional<Piece> room_for(int peer, const Header& header) override;
  void step_until_finished();
  bool waits_for_copies() const;
  size_t largest_piece() const;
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
  Coding coding() const { return {choice_.codec, call_->word_bytes, call_->kernel.floats}; }
  const Message* next_message(int peer, size_t bytes);
  std::vector<int> late_peers(bool has_timed_out);

  Members& members_;
  Transport& transport_;
  const size_t window_bytes_;
  Buffers buffers_;
  Framing framing_;
  CallCheck check_;
  std::atomic<bool> aborted_{false};
  double link_rate_ = 0;

  const Call* call_ = nullptr;
  Choice choice_{};
  Residence residence_{};  // It has a device only if MPI gets that device's addresses.
  // Any other device's spans are staged by these.
  Copies* copies_ = nullptr;
  std::optional<HostDrivenCopies> host_driven_copies_;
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
  float largest_ = 0;        // Of what kMeasure has seen in this call.
  int peers_collected_ = 0;  // By the kReduce or kAgree under way.
  std::vector<const std::byte*> sources_;
  std::vector<Piece> decoded_sources_;
};

}  // namespace pytorch_mpi
