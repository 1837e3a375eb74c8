#include "core/executor/executor.hpp"

#include <system_error>
#include <utility>

#include "core/codecs/quantization.hpp"
#include "core/executor/refill.hpp"

namespace pytorch_mpi {
namespace {

// Longer than ranks usually keep each other waiting.
constexpr Duration kStalledAfter{200};

}  // namespace

Executor::Executor(Members& members, Transport& transport, TypeNamer name_type, size_t window_bytes)
    : members_(members),
      transport_(transport),
      window_bytes_(window_bytes),
      buffers_([this] { progress(); }),
      framing_(members, buffers_),
      check_(members, name_type),
      sources_(members.size()) {}

void Executor::start(const Call& call, Schedule schedule, Clock::duration timeout) {
  call_ = &call;
  schedule_ = schedule;
  codec_ = schedule.codec;
  // Kernels run on the host, so what is reduced is staged even where MPI could read the device.
  const bool is_direct = call.device && call.device->is_direct() && !call.kernel.reduce;
  location_ = {is_direct ? call.device : nullptr, is_direct, timeout};
  copies_ = call.copies;
  if (call.device && !is_direct) {
    const bool saves_a_copy = transport_.needs_buffer(schedule.piece_bytes);
    const size_t unsent = saves_a_copy ? transport_.most_outgoing() : 0;
    CopyPlan plan = plan_copies(call, schedule, members_.rank(), window_bytes_, unsent);
    const std::shared_ptr<std::byte> window = call.device->window(plan.window_bytes);
    copies_ = &host_driven_copies_.emplace(std::move(plan), window, *call.device);
  }
  if (copies_) released_.assign(members_.size(), 0);
  round_ = 0;
  largest_ = 0;
  has_more_rounds_ = true;
  hold({}, {});
  check_.begin(call);
}

bool Executor::advance() {
  bool moved = false;
  const auto move = [&] {
    while (step()) moved = true;
    if (!is_finished()) moved |= progress();
  };
  location_.device ? location_.device->with_device(move) : move();
  return moved;
}

void Executor::check(Deadline& deadline) {
  check_.check_notices();
  if (deadline.waited() >= kStalledAfter) check_.announce_stall();
  if (!waits_for_copies()) return deadline.check_for(late_peers(deadline.has_passed()));
  has_device_timed_out_ = deadline.has_passed();
  if (has_device_timed_out_)
    throw device_timed_out(location_.timeout, "finish its earlier work and its copies");
}

void Executor::abandon() {
  transport_.take_back();
  if (call_->device && copies_ && !has_device_timed_out_)
    await_device([&] { return copies_->are_idle(); }, location_.timeout, "copy a piece");
}

bool Executor::waits_for_copies() const {
  if (!copies_) return false;
  return next_step_ < steps_.size() ? !is_step_brought_ : !copies_->are_idle();
}

size_t Executor::largest_piece() const {
  size_t bytes = 0;
  for (int peer = 0; peer < members_.size(); ++peer)
    bytes = std::max({bytes, call_->bytes_to(peer), call_->bytes_from(peer)});
  return std::min(bytes, schedule_.piece_bytes);
}

bool Executor::step() {
  while (next_step_ == steps_.size()) {
    if (!has_more_rounds_) return false;
    steps_.clear();
    next_step_ = 0;
    has_more_rounds_ = schedule_.describe(*call_, members_.rank(), round_++, steps_);
  }
  Step& next = steps_[next_step_];
  if (copies_ && !is_step_brought_ && !(is_step_brought_ = copies_->bring(next))) return false;
  if (!take(next)) return false;
  ++next_step_;
  ++steps_taken_;
  if (std::exchange(is_step_brought_, false)) copies_->step_is_taken();
  return true;
}

// What was sent must have left, since the caller may now go away for a long time.
bool Executor::is_finished() const {
  if (has_more_rounds_ || next_step_ < steps_.size()) return false;
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (!transport_.is_flushed(peer)) return false;
  }
  return !copies_ || copies_->are_idle();
}

std::optional<Piece> Executor::room_for(int peer, const Header& header, size_t earlier) {
  if (check_.is_for_a_later_call(header)) return std::nullopt;
  // Within a machine, MPI has the kernel map the other's pages, which pinned ones may not allow.
  if (copies_ && !header.is_frame && is_apart(peer)) {
    if (auto room = copies_->room_for(peer, released_[peer] + earlier, header.bytes)) return room;
  }
  return buffers_.take(header.bytes, header.is_frame ? MemoryLocation{} : location_);
}

bool Executor::take(const Step& step) {
  switch (step.kind) {
    case Step::kLoad:
      // The same piece for several peers is copied, or encoded, once.
      if (!((current_.buffer || frame_ || is_rounded_) && loaded_ == step.input))
        hold({step.input}, step.input);
      return true;
    case Step::kCopy:
      buffers_.copy(step.output, step.input, location_);
      return true;
    case Step::kSend:
    case Step::kOffer:
    case Step::kLend:
      return send(step.peer, step.kind);
    case Step::kReceive:
      return receive(step);
    case Step::kAwait:
      return await(step.peer);
    case Step::kReduce:
      return reduce(step, 0, members_.size());
    case Step::kFold:
      return reduce(step, step.peer, step.peer + 2);
    case Step::kTrade:
      return trade(step);
    case Step::kAppend:
      return append(step.peer);
    case Step::kCombine:
      combine(step.output);
      return true;
    case Step::kMeasure:
      largest_ = std::max(largest_, codecs::largest_finite(step.input, coding()));
      hold({{reinterpret_cast<std::byte*>(&largest_), sizeof largest_}}, {});
      return true;
    case Step::kAgree:
      return agree();
    case Step::kRound:
      hold({step.output}, step.output);
      is_rounded_ = is_lossy(codec_) && framing_.round(step.output, coding());
      return true;
  }
  return false;
}

void Executor::hold(Piece piece, Span source) {
  current_ = std::move(piece);
  loaded_ = source;
  frame_.reset();
  is_rounded_ = false;
}

bool Executor::send(int peer, Step::Kind kind) {
  if (!transport_.has_room(peer)) return false;
  const size_t bytes = current_.bytes.size;
  const auto copy_out = [&] {
    if (bytes && !current_.buffer) current_ = buffers_.copy_out(current_.bytes, location_);
  };
  if (location_.device) copy_out();
  if (codec_ != Codec::kNone && bytes && is_apart(peer)) {
    if (!frame_) frame_ = framing_.encode(current_, coding(), is_rounded_);
    if (frame_->buffer) {
      sent.add(bytes, frame_->bytes.size);
      transport_.send(peer, check_.header_for(peer, frame_->bytes.size, true), *frame_);
      return true;
    }
  }
  sent.add(bytes, bytes);
  const Header header = check_.header_for(peer, bytes);
  if (transport_.needs_buffer(bytes) && !current_.buffer) {
    const bool may_stay = copies_ && kind != Step::kOffer && is_apart(peer);
    if (const auto in_window = may_stay ? copies_->to_send(current_.bytes) : std::nullopt)
      return transport_.send(peer, header, *in_window), true;
    copy_out();
  }
  const bool may_lend = kind == Step::kLend && !location_.device && !copies_;
  if (may_lend && transport_.lend(peer, header, current_.bytes)) return true;
  kind == Step::kOffer ? transport_.offer(peer, header, current_)
                       : transport_.send(peer, header, current_);
  return true;
}

const Message* Executor::next_message(int peer, size_t bytes) {
  const Message* message = transport_.peek(peer);
  if (message)
    check_.check(peer, message->header, framing_.piece_bytes_in(peer, *message) == bytes);
  return message;
}

void Executor::release(int peer) {
  transport_.release(peer);
  if (copies_) ++released_[peer];
}

// The header is checked at once, since a peer in another call might never let the rest come.
bool Executor::await(int peer) {
  const Message* message = transport_.peek(peer);
  if (message) check_.check(peer, message->header, true);
  return message;
}

bool Executor::receive(const Step& step) {
  const Message* message = next_message(step.peer, step.output.size);
  if (!message) return false;
  if (message->is_lent) return !message->was_taken_back && fetch(step);
  Arriving copy = framing_.unpack(step.peer, *message, coding(), step.output, location_);
  buffers_.await(copy.is_done, location_.timeout);
  // What has landed in the window is not a buffer that may be passed on as it is.
  hold(copy.piece.bytes == step.output ? Piece{step.output} : std::move(copy.piece), step.output);
  if (const Piece& payload = message->payload; message->header.is_frame)
    frame_ = payload.buffer ? payload : buffers_.copy_out(payload.bytes, {});
  release(step.peer);
  return true;
}

bool Executor::fetch(const Step& step) {
  hold({step.output}, step.output);
  try {
    if (!transport_.fetch(step.peer, current_.bytes)) return false;
  } catch (const std::system_error& error) {
    throw CommunicationError("the memory of " + name_ranks({members_.world_rank(step.peer)}) +
                             " can no longer be read (" + error.what() +
                             "). If that rank is still running, set PYTORCH_MPI_SHARED_MEMORY=0.");
  }
  release(step.peer);
  return true;
}

// Of the ranks from `first` to before `end`, among which this one is.
bool Executor::reduce(const Step& step, int first, int end) {
  const int rank = members_.rank();
  const size_t bytes = step.input.size;
  for (int peer; (peer = first + peers_collected_) < end; ++peers_collected_) {
    if (peer == rank) continue;
    const Message* message = next_message(peer, bytes);
    if (!message) return false;
    sources_[peer] =
        held_sources_.emplace_back(framing_.piece_in(peer, *message, coding())).bytes.data;
  }
  peers_collected_ = 0;

  hold({step.output}, step.output);
  if (bytes) {
    sources_[rank] = step.input.data;
    if (step.output.size == 0) current_ = buffers_.take(bytes, {});
    const Kernel& kernel = call_->kernel;
    kernel.reduce(current_.bytes.data, &sources_[first], end - first, bytes / kernel.element_bytes);
  }
  held_sources_.clear();
  for (int peer = first; peer < end; ++peer) {
    if (peer != rank) release(peer);
  }
  return true;
}

bool Executor::trade(const Step& step) {
  if (step.refill.size && !transport_.has_room(step.peer)) return false;
  const Message* message = next_message(step.peer, step.input.size);
  if (!message) return false;
  if (message->is_traded) {
    std::byte* buffer = message->payload.bytes.data;
    consume_and_refill(call_->kernel, members_.rank(), step, buffer);
    release(step.peer);
    hold({{buffer, step.refill.size}}, step.refill);
  } else {
    call_->kernel.reduce ? reduce(step, 0, 2) : receive(step);
    hold({step.refill}, step.refill);
  }
  return step.refill.size == 0 || send(step.peer, Step::kOffer);
}

bool Executor::append(int peer) {
  const size_t bytes = current_.bytes.size;
  const Message* message = next_message(peer, bytes);
  if (!message) return false;
  if (bytes) {
    const Piece both = buffers_.take(2 * bytes, {});
    std::copy_n(current_.bytes.data, bytes, both.bytes.data);
    framing_.unpack(peer, *message, coding(), both.bytes.piece(1, bytes), {});
    hold(both, {});
  }
  release(peer);
  return true;
}

void Executor::combine(Span output) {
  const int size = members_.size();
  for (int distance = 0; distance < size; ++distance)
    sources_[(members_.rank() + distance) % size] =
        current_.bytes.piece(distance, output.size).data;
  const Kernel& kernel = call_->kernel;
  kernel.reduce(output.data, sources_.data(), size, output.size / kernel.element_bytes);
}

// All ranks add the same numbers in the same order, and so decide alike.
bool Executor::agree() {
  const int rank = members_.rank();
  for (int peer; (peer = peers_collected_) < members_.size(); ++peers_collected_) {
    if (peer != rank && !next_message(peer, sizeof largest_)) return false;
  }
  peers_collected_ = 0;
  double bound = 0;
  for (int peer = 0; peer < members_.size(); ++peer) {
    float largest = largest_;
    if (peer != rank) {
      std::memcpy(&largest, transport_.peek(peer)->payload.bytes.data, sizeof largest);
      release(peer);
    }
    bound += largest;
  }
  if (bound * codecs::kMostGrowth > call_->kernel.floats->largest) codec_ = Codec::kLossless;
  hold({}, {});
  return true;
}

// Also those of the round's later steps, so that a time-out names all that are missing.
std::vector<int> Executor::late_peers(bool has_timed_out) {
  std::vector<int> late;
  const auto expect_from = [&](int peer) {
    if (peer == members_.rank()) return;
    const Message* message = transport_.peek(peer);
    if (!message || message->was_taken_back) late.push_back(peer);
  };
  if (next_step_ == steps_.size()) {
    for (int peer = 0; peer < members_.size(); ++peer) {
      if (!transport_.is_flushed(peer)) late.push_back(peer);
    }
    return late;
  }
  const Step& blocked = steps_[next_step_];
  // The peer of a doubling may only be waiting for another. Not before the time-out, because a
  // silent rank may also have finished the call and exited.
  if (blocked.kind == Step::kAppend && has_timed_out) late = check_.silent_peers();
  if (!late.empty()) return late;
  if (blocked.kind == Step::kReduce || blocked.kind == Step::kAgree) {
    for (int peer = 0; peer < members_.size(); ++peer) expect_from(peer);
    if (blocked.kind == Step::kAgree) return late;
  } else if (blocked.kind != Step::kReceive) {
    late.push_back(blocked.peer);
  }
  // After the first round, a later step's peer may only be waiting for another's piece to pass on.
  std::vector<bool> is_seen(members_.size());
  for (size_t i = round_ == 1 ? 0 : next_step_; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    if (step.kind != Step::kReceive) {
      if (round_ > 1) break;
    } else if (i == next_step_ || !is_seen[step.peer]) {
      is_seen[step.peer] = true;
      if (i >= next_step_) expect_from(step.peer);
    }
  }
  std::sort(late.begin(), late.end());
  late.erase(std::unique(late.begin(), late.end()), late.end());
  return late;
}

}  // namespace pytorch_mpi
