#include "mpi/notes.hpp"

#include <list>
#include <mutex>

#include "mpi/requests.hpp"

namespace pytorch_mpi::notes {
namespace {

using runtime::check;

struct Leaving {
  int tag;
  std::string content;
  MPI_Request request;
};

// Never destroyed: exit handlers and detached threads outlive static objects.
std::mutex& mutex = *new std::mutex;
std::list<Leaving>& leaving = *new std::list<Leaving>;

void forget_those_that_have_left() {
  leaving.remove_if([](Leaving& note) { return is_finished(note.request); });
}

}  // namespace

void post(int receiver, int tag, std::string content) {
  const std::lock_guard lock(mutex);
  Leaving& note = leaving.emplace_back(Leaving{tag, std::move(content), MPI_REQUEST_NULL});
  check(MPI_Isend(note.content.data(), static_cast<int>(note.content.size()), MPI_BYTE, receiver,
                  tag, session.world, &note.request),
        "MPI_Isend");
  forget_those_that_have_left();
}

bool have_left(int tag) {
  const std::lock_guard lock(mutex);
  forget_those_that_have_left();
  return std::none_of(leaving.begin(), leaving.end(),
                      [&](const Leaving& note) { return note.tag == tag; });
}

std::optional<Note> take(int sender, int tag) {
  int has_arrived = 0, bytes = 0;
  MPI_Message handle;
  MPI_Status status;
  check(MPI_Improbe(sender, tag, session.world, &has_arrived, &handle, &status), "MPI_Improbe");
  if (!has_arrived) return std::nullopt;
  check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
  Note note{status.MPI_SOURCE, std::string(bytes, '\0')};
  // It is short, so it has come whole.
  check(MPI_Mrecv(note.content.data(), bytes, MPI_BYTE, &handle, MPI_STATUS_IGNORE), "MPI_Mrecv");
  return note;
}

}  // namespace pytorch_mpi::notes
