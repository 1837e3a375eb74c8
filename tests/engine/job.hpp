// A group's executors, which take turns in one thread in a seeded order, or have a thread each.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <thread>

#include "cases.hpp"
#include "core/executor/executor.hpp"
#include "core/transports/shared_queues.hpp"
#include "network.hpp"

namespace pytorch_mpi::tests {

constexpr std::chrono::minutes kPatience{1};
enum class Path { kNetwork, kSharedMemory };

inline std::vector<Path> paths_for(int size) {
  if (size == 1 || size > SharedQueues::kMostRanks) return {Path::kNetwork};
  return {Path::kNetwork, Path::kSharedMemory};
}

struct Rank {
  Rank(Network& network, int rank, std::unique_ptr<Transport> its_transport)
      : members(network, rank),
        transport(std::move(its_transport)),
        executor(
            members, *transport, [](uint8_t type) { return "type " + std::to_string(type); },
            // So small that slots are reused, with blocks of one piece or of several.
            rank % 2 ? 256 : 2048) {}

  void start(const Case& test, Clock::duration its_timeout, bool on_device = false) {
    timeout = its_timeout;
    part.emplace(test, members.rank(), on_device ? &device : nullptr);
    if (auto* in_process = dynamic_cast<InProcessTransport*>(transport.get()))
      in_process->most_waiting = test.pieces_in_flight + 1;
    executor.start(part->call,
                   {test.subject.algorithm, test.piece_bytes, test.machine_map.get(), test.codec,
                    test.pieces_in_flight, test.goes_both_ways},
                   timeout);
  }
  // Returns the error, or nothing.
  std::string finish() {
    try {
      Deadline deadline(members, timeout);
      for (Backoff backoff; !executor.is_finished();) {
        const size_t steps = executor.steps_taken();
        const bool moved = executor.advance();
        if (executor.steps_taken() != steps) {
          deadline = {members, timeout};
        } else if (!executor.is_finished() && deadline.tick(moved)) {
          executor.check(deadline);
        }
        backoff.pause(moved);
      }
      return "";
    } catch (const CommunicationError& error) {
      executor.abandon();
      return error.what();
    }
  }

  InProcessMembers members;
  std::unique_ptr<Transport> transport;
  LateDevice device;
  Executor executor;
  std::optional<Part> part;
  Clock::duration timeout = kPatience;
  size_t steps_taken = 0;
  size_t most_steps = SIZE_MAX;
};

class Job {
 public:
  Job(int size, Path path, unsigned seed) : network(size), random_(seed) {
    std::shared_ptr<std::byte> memory;
    if (path == Path::kSharedMemory) memory = zeros(SharedQueues::memory_bytes(size));
    for (int rank = 0; rank < size; ++rank) {
      std::unique_ptr<Transport> transport;
      if (memory) {
        // Most jobs lend even the smallest piece, and the rest none.
        transport = std::make_unique<SharedQueues>(memory, rank, size, seed % 3 ? 1 : SIZE_MAX);
      } else {
        transport = std::make_unique<InProcessTransport>(network, rank, random_());
      }
      ranks.emplace_back(network, rank, std::move(transport));
    }
  }

  // Until nothing can move.
  void take_turns() {
    std::vector<Rank*> order;
    for (Rank& rank : ranks) order.push_back(&rank);
    for (bool moved = true; std::exchange(moved, false);) {
      std::shuffle(order.begin(), order.end(), random_);
      for (Rank* rank : order) {
        if (rank->steps_taken == rank->most_steps) continue;
        moved |= rank->executor.progress();
        moved |= rank->device.advance();
        for (size_t turn = 1 + random_() % (4 * ranks.size());
             turn && rank->steps_taken < rank->most_steps && rank->executor.step(); --turn) {
          ++rank->steps_taken;
          moved = true;
        }
      }
    }
  }

  template <typename Body>
  void in_threads(Body body) {
    std::vector<std::thread> threads;
    for (Rank& rank : ranks) threads.emplace_back([&] { body(rank); });
    for (std::thread& thread : threads) thread.join();
  }

  bool is_right() const {
    return std::all_of(ranks.begin(), ranks.end(), [](const Rank& rank) {
      return rank.executor.is_finished() && rank.part->is_right();
    });
  }

  Network network;
  std::deque<Rank> ranks;

 private:
  static std::shared_ptr<std::byte> zeros(size_t bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return {static_cast<std::byte*>(memory), [bytes](std::byte* data) { munmap(data, bytes); }};
  }

  std::minstd_rand random_;
};

}  // namespace pytorch_mpi::tests
