#include "mpi/meeting.hpp"

#include <map>
#include <mutex>

#include "executor/wait.hpp"

namespace pytorch_mpi {
namespace {

// The turn in which a rank says why it has left.
constexpr int64_t kLeaving = -1;

// It heads each greeting.
struct Subject {
  uint64_t group;
  uint64_t number;
  int64_t turn;
};

// One for the process, since threads may make groups at the same time.
struct Board {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> meetings_begun;
  // By group and number, and then by turn and world rank. A meeting that has ended has no entry.
  using Greetings = std::map<std::pair<int64_t, int>, std::string>;
  std::map<std::pair<uint64_t, uint64_t>, Greetings> meetings;

  void file_arrivals() {
    while (auto note = notes::take(MPI_ANY_SOURCE, notes::kGreetingTag)) {
      Subject subject;
      std::memcpy(&subject, note->content.data(), sizeof subject);
      const std::pair key(subject.group, subject.number);
      if (subject.number < meetings_begun[subject.group] && !meetings.count(key)) continue;
      meetings[key][{subject.turn, note->sender}] = note->content.substr(sizeof subject);
    }
  }
};

Board& board = *new Board;

uint64_t hash_of(const std::vector<int>& world_ranks) {
  uint64_t hash = 0;
  for (const int rank : world_ranks) hash = hash * 1000003 + rank + 1;
  return hash;
}

}  // namespace

Meeting::Meeting(MpiMembers& members, Duration timeout)
    : members_(members),
      timeout_(bounded(timeout)),
      mpi_pass_(runtime::require_mpi()),
      group_(hash_of(members.world_ranks())) {
  const std::lock_guard lock(board.mutex);
  number_ = board.meetings_begun[group_]++;
  board.meetings[{group_, number_}];
}

Meeting::~Meeting() {
  const std::lock_guard lock(board.mutex);
  board.meetings.erase({group_, number_});
}

std::vector<std::string> Meeting::exchange(const std::string& own) {
  std::vector<std::string> contents(members_.size(), own);
  tell_all(++turn_, own);
  try {
    Wait wait(members_, timeout_);
    for (;;) {
      const std::vector<int> late = collect(contents);
      if (late.empty() && notes::have_left(notes::kGreetingTag)) return contents;
      if (wait.pause(false)) wait.check_for(late);
    }
  } catch (const CommunicationError& error) {
    leave(error);
    throw;
  }
}

void Meeting::leave(const CommunicationError& reason) {
  tell_all(kLeaving, reason.what());
}

void Meeting::check_for_leavers() {
  std::vector<std::string> contents(members_.size());
  collect(contents);
}

void Meeting::tell_all(int64_t turn, const std::string& content) {
  const Subject subject{group_, number_, turn};
  const std::string note = std::string(reinterpret_cast<const char*>(&subject), sizeof subject);
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (peer == members_.rank()) continue;
    notes::post(members_.world_rank(peer), notes::kGreetingTag, note + content);
  }
}

// Returns the peers that have not spoken in this turn.
std::vector<int> Meeting::collect(std::vector<std::string>& contents) {
  const std::lock_guard lock(board.mutex);
  board.file_arrivals();
  const Board::Greetings& greetings = board.meetings[{group_, number_}];
  if (!greetings.empty() && greetings.begin()->first.first == kLeaving) {
    const auto& [from, reason] = *greetings.begin();
    throw CommunicationError(name_ranks({from.second}) + " gave up: " + reason);
  }
  std::vector<int> late;
  for (int peer = 0; peer < members_.size(); ++peer) {
    const auto greeting = greetings.find({turn_, members_.world_rank(peer)});
    if (greeting != greetings.end()) {
      contents[peer] = greeting->second;
    } else if (peer != members_.rank()) {
      late.push_back(peer);
    }
  }
  return late;
}

}  // namespace pytorch_mpi
