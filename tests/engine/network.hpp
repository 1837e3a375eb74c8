// Ranks within one process. Their transport gives the least that an algorithm may count on, and
// like MPI it reads a large payload only when the receiver has made room for it.
#pragma once

#include <list>
#include <mutex>
#include <numeric>
#include <random>

#include "core/algorithms/algorithms.hpp"
#include "core/transports/transport.hpp"

namespace pytorch_mpi::tests {

struct Packet {
  Header header;
  std::vector<std::byte> enclosed;
  Span apart;
};

struct Link {
  std::list<Packet> packets;
  // These count messages.
  size_t landed = 0, released = 0;
  size_t bytes = 0;
  size_t largest_message = 0;
};

struct Network {
  explicit Network(int size) : size(size), links(size * size), notices(size), exited(size) {}
  Link& link(int from, int to) { return links[from * size + to]; }

  const int size;
  std::mutex mutex;
  std::vector<Link> links;
  std::vector<std::list<Notice>> notices;
  std::vector<std::atomic<bool>> exited;
};

class InProcessMembers final : public Members {
 public:
  InProcessMembers(Network& network, int rank)
      : Members(all_ranks(network.size), rank), network_(network) {}

  bool has_exited(int peer) override { return network_.exited[peer]; }
  bool is_exiting() const override { return network_.exited[rank_]; }
  void notify(int peer, const std::string& content) override {
    const std::lock_guard lock(network_.mutex);
    network_.notices[peer].push_back({rank_, content});
  }
  std::optional<Notice> next_notice() override {
    const std::lock_guard lock(network_.mutex);
    std::list<Notice>& own = network_.notices[rank_];
    if (own.empty()) return std::nullopt;
    const Notice notice = std::move(own.front());
    own.pop_front();
    return notice;
  }

 private:
  static std::vector<int> all_ranks(int size) {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  Network& network_;
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(Network& network, int rank, unsigned seed)
      : network_(network), rank_(rank), random_(seed), ends_(network.size) {}

  bool needs_buffer(size_t bytes) const override { return bytes > 16; }
  bool has_room(int peer) override {
    Ends& ends = ends_[peer];
    if (ends.sent - ends.known_released >= most_waiting) {
      const std::lock_guard lock(network_.mutex);
      ends.known_released = network_.link(rank_, peer).released;
    }
    return ends.sent - ends.known_released < most_waiting;
  }
  size_t most_outgoing() const override { return most_waiting; }

  void send(int peer, const Header& header, const Piece& payload) override {
    if (!has_room(peer)) throw std::logic_error("sent without room");
    Link& link = network_.link(rank_, peer);
    Packet packet{header, {}, {}};
    if (needs_buffer(header.bytes)) {
      if (!payload.buffer) throw std::logic_error("sent a borrowed span");
      packet.apart = payload.bytes;
      sent_from.push_back(payload.bytes);
      ends_[peer].held.emplace_back(ends_[peer].sent, payload);
    } else {
      packet.enclosed.assign(payload.bytes.data, payload.bytes.data + header.bytes);
    }
    const std::lock_guard lock(network_.mutex);
    link.packets.push_back(std::move(packet));
    link.bytes += header.bytes;
    link.largest_message = std::max<size_t>(link.largest_message, header.bytes);
    ++ends_[peer].sent;
  }
  bool is_flushed(int peer) const override { return ends_[peer].held.empty(); }

  const Message* peek(int peer) override {
    return ends_[peer].arrived.empty() ? nullptr : &ends_[peer].arrived.front().message;
  }
  void release(int peer) override {
    ends_[peer].arrived.pop_front();
    const std::lock_guard lock(network_.mutex);
    ++network_.link(peer, rank_).released;
  }

  // A message that is only delayed counts as movement, so that "nothing moved" means "stuck".
  bool progress(ReceiveBuffers& buffers) override {
    const std::lock_guard lock(network_.mutex);
    bool moved = false;
    for (int peer = 0; peer < network_.size; ++peer) {
      auto& held = ends_[peer].held;
      while (!held.empty() && held.front().first < network_.link(rank_, peer).landed) {
        held.pop_front();
        moved = true;
      }
      Link& link = network_.link(peer, rank_);
      if (!link.packets.empty()) moved |= land(link, peer, buffers);
    }
    return moved;
  }

  size_t most_waiting = algorithms::kLeastPiecesInFlight + 1;  // At one peer.
  // Of the payloads that are not enclosed.
  Spans sent_from, received_in;

 private:
  struct Arrival {
    Message message;
    std::vector<std::byte> enclosed;
  };
  struct Ends {
    std::list<std::pair<size_t, Piece>> held;  // With their messages' numbers.
    std::list<Arrival> arrived;
    size_t sent = 0, known_released = 0;
  };

  bool land(Link& link, int peer, ReceiveBuffers& buffers) {
    Packet& packet = link.packets.front();
    std::optional<Piece> room = Piece{{packet.enclosed.data(), packet.enclosed.size()}};
    if (packet.apart.size) room = buffers.room_for(peer, packet.header, ends_[peer].arrived.size());
    if (!room) return false;
    if (random_() % 4 == 0) return true;
    if (packet.apart.size) received_in.push_back(room->bytes);
    std::copy_n(packet.apart.data, packet.apart.size, room->bytes.data);
    ends_[peer].arrived.push_back({{packet.header, *room}, std::move(packet.enclosed)});
    link.packets.pop_front();
    ++link.landed;
    return true;
  }

  Network& network_;
  const int rank_;
  std::minstd_rand random_;
  std::vector<Ends> ends_;
};

}  // namespace pytorch_mpi::tests
