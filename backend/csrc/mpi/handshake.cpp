#include "mpi/handshake.hpp"

#include <map>
#include <mutex>

#include "core/executor/deadline.hpp"

namespace pytorch_mpi {
namespace {

// The round in which a rank says why it has left.
constexpr int64_t kLeaving = -1;

// It heads each greeting.
struct Subject {
  uint64_t group;
  uint64_t number;
  int64_t round;
};

// One for the process, since threads may make groups at the same time.
struct Inbox {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> handshakes_begun;
  // By group and number, and then by round and world rank. A handshake that has ended has no entry.
  using Greetings = std::map<std::pair<int64_t, int>, std::string>;
  std::map<std::pair<uint64_t, uint64_t>, Greetings> handshakes;

  void file_arrivals() {
    while (auto note = notes::take(MPI_ANY_SOURCE, notes::kGreetingTag)) {
      Subject subject;
      std::memcpy(&subject, note->content.data(), sizeof subject);
      const std::pair key(subject.group, subject.number);
      if (subject.number < handshakes_begun[subject.group] && !handshakes.count(key)) continue;
      handshakes[key][{subject.round, note->sender}] = note->content.substr(sizeof subject);
    }
  }
};

Inbox& inbox = *new Inbox;

uint64_t hash_of(const std::vector<int>& world_ranks) {
  uint64_t hash = 0;
  for (const int rank : world_ranks) hash = hash * 1000003 + rank + 1;
  return hash;
}

}  // namespace

Handshake::Handshake(MpiMembers& members, Duration timeout)
    : members_(members),
      timeout_(bounded(timeout)),
      mpi_pass_(runtime::require_mpi()),
      group_(hash_of(members.world_ranks())) {
  const std::lock_guard lock(inbox.mutex);
  number_ = inbox.handshakes_begun[group_]++;
  inbox.handshakes[{group_, number_}];
}

Handshake::~Handshake() {
  const std::lock_guard lock(inbox.mutex);
  inbox.handshakes.erase({group_, number_});
}

std::vector<std::string> Handshake::exchange(const std::string& own) {
  std::vector<std::string> contents(members_.size(), own);
  tell_all(++round_, own);
  try {
    Deadline deadline(members_, timeout_);
    for (Backoff backoff;; backoff.pause()) {
      const std::vector<int> late = collect(contents);
      if (late.empty() && notes::have_left(notes::kGreetingTag)) return contents;
      if (backoff.is_interrupted()) throw CommunicationError(kInterrupted);
      if (deadline.tick(false)) deadline.check_for(late);
    }
  } catch (const CommunicationError& error) {
    leave(error);
    throw;
  }
}

void Handshake::leave(const CommunicationError& reason) {
  tell_all(kLeaving, reason.what());
}

void Handshake::check_for_leavers() {
  std::vector<std::string> contents(members_.size());
  collect(contents);
}

void Handshake::tell_all(int64_t round, const std::string& content) {
  const Subject subject{group_, number_, round};
  const std::string note = std::string(reinterpret_cast<const char*>(&subject), sizeof subject);
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (peer == members_.rank()) continue;
    notes::post(members_.world_rank(peer), notes::kGreetingTag, note + content);
  }
}

// Returns the peers that have not spoken in this round.
std::vector<int> Handshake::collect(std::vector<std::string>& contents) {
  const std::lock_guard lock(inbox.mutex);
  inbox.file_arrivals();
  const Inbox::Greetings& greetings = inbox.handshakes[{group_, number_}];
  if (!greetings.empty() && greetings.begin()->first.first == kLeaving) {
    const auto& [from, reason] = *greetings.begin();
    throw CommunicationError(name_ranks({from.second}) + " gave up: " + reason);
  }
  std::vector<int> late;
  for (int peer = 0; peer < members_.size(); ++peer) {
    const auto greeting = greetings.find({round_, members_.world_rank(peer)});
    if (greeting != greetings.end()) {
      contents[peer] = greeting->second;
    } else if (peer != members_.rank()) {
      late.push_back(peer);
    }
  }
  return late;
}

}  // namespace pytorch_mpi
