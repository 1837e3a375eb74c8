#include "mpi/relay.hpp"

#include <pthread.h>

#include <deque>
#include <map>

#include "core/executor/buffers.hpp"
#include "mpi/requests.hpp"

namespace pytorch_mpi::relay {
namespace {

using runtime::check;

// The thread never spins, since the program needs the cores. It naps longer as it stays idle.
constexpr std::chrono::microseconds kShortestNap{100}, kLongestNap{2000};
constexpr size_t kLeastBulk = 24 << 10;

struct Address {
  int world_rank;
  int tag;
  bool is_transfer;
  int way;

  int as_tag() const {
    return ((tag * session.size + world_rank) * 2 + is_transfer) * Cabling::kWays + way;
  }
  static Address of_tag(int packed) {
    const int rest = packed / Cabling::kWays / 2;
    return {rest % session.size, rest / session.size, packed / Cabling::kWays % 2 == 1,
            packed % Cabling::kWays};
  }
};

struct Parcel {
  Piece content;
  Address address;
  MPI_Request request = MPI_REQUEST_NULL;
};

class Relay {
 public:
  explicit Relay(Cabling cabling) : cabling(std::move(cabling)) {}

  MPI_Request send(Span bytes, Address to) const {
    const int hop = cabling.next_hop(session.rank, to.world_rank, to.way);
    const bool is_last = hop == to.world_rank;
    const MPI_Comm of_group = to.is_transfer ? session.for_transfers : session.for_collectives;
    // As in Lanes::send_payload(), so that two cables side by side both get some.
    const auto isend = bytes.size >= kLeastBulk ? MPI_Issend : MPI_Isend;
    MPI_Request request;
    check(isend(bytes.data, static_cast<int>(bytes.size), MPI_BYTE, hop,
                is_last ? to.tag : to.as_tag(), is_last ? of_group : session.for_relays, &request),
          "MPI_Isend");
    return request;
  }

  void poll() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    do {
      for (auto& [source, parcels] : arriving_) {
        for (; !parcels.empty() && is_finished(parcels[0].request); parcels.pop_front()) {
          const Parcel& parcel = parcels[0];
          leaving_.add(send(parcel.content.bytes, parcel.address), parcel.content);
        }
      }
    } while (take_next());
    leaving_.test([](const Piece&) {});
  }

  Clock::duration nap() const {
    return std::clamp<Clock::duration>((Clock::now() - last_parcel_.load()) / 16, kShortestNap,
                                       kLongestNap);
  }

  const Cabling cabling;
  const bool is_needed = cabling.relays(session.rank);

 private:
  // Only the holder of the mutex receives on this communicator, so it gets what it has probed.
  bool take_next() {
    int has_arrived = 0, bytes = 0;
    MPI_Status status;
    // The first look may only bring a message in from the network.
    for (int look = 0; look < 2 && !has_arrived; ++look) {
      check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, session.for_relays, &has_arrived, &status),
            "MPI_Iprobe");
    }
    if (!has_arrived) return false;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
    Parcel& parcel = arriving_[status.MPI_SOURCE].emplace_back(
        Parcel{bytes ? buffers_.take(bytes, {}) : Piece{}, Address::of_tag(status.MPI_TAG)});
    check(MPI_Irecv(parcel.content.bytes.data, bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG,
                    session.for_relays, &parcel.request),
          "MPI_Irecv");
    last_parcel_ = Clock::now();
    return true;
  }

  std::mutex mutex_;
  Buffers buffers_{[] {}};
  std::map<int, std::deque<Parcel>> arriving_;  // By neighbour, in the order in which they go on.
  Requests<Piece> leaving_;
  std::atomic<Clock::time_point> last_parcel_{};
};

// Never destroyed: exit handlers and detached threads outlive static objects.
std::atomic<Relay*> the_relay{nullptr};

}  // namespace

void start(Cabling cabling, bool (*may_poll)()) {
  the_relay = new Relay(std::move(cabling));
  if (!is_on_this_rank()) return;
  std::thread([may_poll] {
    pthread_setname_np(pthread_self(), "mpi relay");
    for (; may_poll(); std::this_thread::sleep_for(the_relay.load()->nap())) {
      const auto pass = session.gate.enter();
      if (!pass) return;
      try {
        poll();
      } catch (const std::exception&) {
        return;  // The program's own calls report an MPI that has failed.
      }
    }
  }).detach();
}

const Cabling* cabling() {
  return the_relay ? &the_relay.load()->cabling : nullptr;
}

bool is_on_this_rank() {
  return the_relay && the_relay.load()->is_needed;
}

int tags_for_each_tag() {
  return the_relay ? session.size * 2 * Cabling::kWays : 1;
}

MPI_Request send(Span bytes, int world_rank, int tag, MPI_Comm communicator, int way) {
  return the_relay.load()->send(bytes,
                                {world_rank, tag, communicator == session.for_transfers, way});
}

void poll() {
  if (is_on_this_rank()) the_relay.load()->poll();
}

}  // namespace pytorch_mpi::relay
