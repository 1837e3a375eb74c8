#include "mpi/inquiry.hpp"

#include <pthread.h>

#include <cstring>
#include <mutex>

#include "mpi/notes.hpp"
#include "mpi/runtime.hpp"

namespace pytorch_mpi::inquiry {
namespace {

constexpr Duration kLookEvery{100};
constexpr Duration kPatience{1000};
// Below every transport's eager limit, as notes::take() needs.
constexpr size_t kPartBytes = 3000;

// It heads a question, and each part of an answer.
struct Subject {
  uint32_t number;
  uint32_t is_last;
};

std::string headed(Subject subject, const std::string& text) {
  return std::string(reinterpret_cast<const char*>(&subject), sizeof subject) + text;
}

std::pair<Subject, std::string> split(const notes::Note& note) {
  Subject subject;
  std::memcpy(&subject, note.content.data(), sizeof subject);
  return {subject, note.content.substr(sizeof subject)};
}

// Returns whether an answer is still on its way out.
bool answer_all(const std::function<std::string(const std::string&)>& answer) {
  // The first look may only bring the note in from the network.
  for (int look = 0; look < 2; ++look) {
    while (const auto note = notes::take(MPI_ANY_SOURCE, notes::kQuestionTag)) {
      const auto [subject, question] = split(*note);
      const std::string text = answer(question);
      for (size_t at = 0; at <= text.size(); at += kPartBytes) {
        notes::post(
            note->sender, notes::kAnswerTag,
            headed({subject.number, at + kPartBytes > text.size()}, text.substr(at, kPartBytes)));
      }
    }
  }
  return !notes::have_left(notes::kAnswerTag);
}

}  // namespace

void serve(std::function<std::string(const std::string&)> answer, std::function<bool()> may_poll) {
  std::thread([answer = std::move(answer), may_poll = std::move(may_poll)] {
    pthread_setname_np(pthread_self(), "mpi inquiries");
    for (bool is_sending = false;;) {
      std::this_thread::sleep_for(is_sending ? Duration(1) : kLookEvery);
      if (!is_sending && !may_poll()) return;
      const auto pass = session.gate.enter();
      if (!pass) return;
      try {
        is_sending = answer_all(answer);
      } catch (const std::exception&) {
        return;  // The program's own calls report an MPI that has failed.
      }
    }
  }).detach();
}

Texts ask(const Texts& questions) {
  static std::mutex& mutex = *new std::mutex;
  static uint32_t number = 0;
  const auto pass = runtime::require_mpi();
  const std::lock_guard lock(mutex);
  ++number;
  for (const auto& [rank, question] : questions)
    notes::post(rank, notes::kQuestionTag, headed({number, true}, question));

  Texts begun, whole;
  for (Backoff backoff; whole.size() < questions.size() && backoff.waited() < kPatience;) {
    const auto note = notes::take(MPI_ANY_SOURCE, notes::kAnswerTag);
    if (!note) {
      backoff.pause();
      continue;
    }
    const auto [subject, part] = split(*note);
    if (subject.number != number) continue;
    begun[note->sender] += part;
    if (subject.is_last) whole.insert(begun.extract(note->sender));
    backoff = {};
  }
  return whole;
}

}  // namespace pytorch_mpi::inquiry
