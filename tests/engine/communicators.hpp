// A group's communicators in one process, with their progress threads.
#pragma once

#include "comm/communicator.hpp"
#include "gpu.hpp"
#include "job.hpp"

namespace pytorch_mpi::tests {

using Requested = std::shared_ptr<Request>;

constexpr Duration kShort{30};

class Communicators {
 public:
  explicit Communicators(int size, unsigned seed = 1,
                         std::shared_ptr<Observer> observer_of_rank_0 = {})
      : network(size), gates(size), for_transfers_(size) {
    for (int rank = 0; rank < size; ++rank) {
      channels.emplace_back(
          new Channels{std::make_unique<InProcessMembers>(network, rank),
                       {in_blocks(size, 1), false, kPieceBytes},
                       std::make_unique<InProcessTransport>(network, rank, seed + rank),
                       std::make_unique<InProcessTransport>(for_transfers_, rank, seed)});
      QueueOptions options{channels.back(), gates[rank],
                           [](uint8_t) { return std::string("words"); }};
      if (rank == 0 && observer_of_rank_0) options.observers = {observer_of_rank_0};
      communicators_.emplace_back(options, kPieceBytes);
    }
  }
  // It would hang if a thread or a request were left behind.
  ~Communicators() {
    communicators_.clear();
    for (const auto& each : channels) wait_until([&] { return each.use_count() == 1; });
    channels.clear();
  }

  Communicator& operator[](int rank) { return communicators_[rank]; }

  static constexpr size_t kPieceBytes = 64;
  Network network;
  std::deque<Gate> gates;
  std::vector<std::shared_ptr<Channels>> channels;

 private:
  Network for_transfers_;
  std::deque<Communicator> communicators_;
};

template <typename Body>
void side_by_side(int count, Body body) {
  std::vector<std::thread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread& thread : threads) thread.join();
}

inline Case all_reduce(int size, size_t length) {
  return {{"all_reduce", CallKind::kAllReduce, nullptr}, size, length};
}

inline Collective collective(const Call& call, SequenceNumber sequence,
                             Clock::duration timeout = kPatience) {
  const auto next_call = [&call, is_made = false](Call& next) mutable {
    next = call;
    return !std::exchange(is_made, true);
  };
  return {"collective", timeout, std::move(sequence), next_call};
}

inline PointToPoint point_to_point(bool is_send, int peer, int tag, Words& words,
                                   Clock::duration timeout) {
  const Span span{reinterpret_cast<std::byte*>(words.data()), words.size() * sizeof(Word)};
  return {is_send, peer, tag, span.size, PointToPoint::kBytes, timeout, [span] { return span; }};
}
inline PointToPoint send_to(int peer, Words& words, int tag = 0,
                            Clock::duration timeout = kPatience) {
  return point_to_point(true, peer, tag, words, timeout);
}
inline PointToPoint receive_from(int peer, Words& words, int tag = 0,
                                 Clock::duration timeout = kPatience) {
  return point_to_point(false, peer, tag, words, timeout);
}

// Leaves it to the progress thread.
inline Requested in_background(Requested request) {
  request->poll(0);
  return request;
}

// Both return the error, or nothing.
inline std::string outcome_unattended(const Requested& request) {
  wait_until([&] { return request->test(); });
  return request->error() ? what_of(request->error()) : "";
}
inline std::string outcome(const Requested& request) {
  request->wait();
  return outcome_unattended(request);
}

inline bool starts_with(const std::string& text, const std::string& start) {
  return text.rfind(start, 0) == 0;
}

}  // namespace pytorch_mpi::tests
