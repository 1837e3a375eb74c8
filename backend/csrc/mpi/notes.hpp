// Short messages between processes, outside any group's transports. Ranks are world ranks, and
// callers hold a pass of session.gate.
#pragma once

#include <optional>
#include <string>

namespace pytorch_mpi::notes {

// The first and the third must stay in every release, so that ranks can refuse each other.
constexpr int kGoodbyeTag = 0;
constexpr int kQuestionTag = 1;
constexpr int kProtocolTag = 2;
constexpr int kAnswerTag = 3;
constexpr int kGreetingTag = 4;
// From here on, a tag is a group's address.
constexpr int kFirstAddress = 5;

struct Note {
  int sender;
  std::string content;
};

// Returns at once.
void post(int receiver, int tag, std::string content);
// Whether the notes with this tag have left. Until then, they need calls of MPI to move.
bool have_left(int tag);
// Either argument may be MPI's wildcard.
std::optional<Note> take(int sender, int tag);

}  // namespace pytorch_mpi::notes
