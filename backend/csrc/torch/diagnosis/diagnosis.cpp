#include "torch/diagnosis/diagnosis.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "mpi/inquiry.hpp"
#include "mpi/runtime.hpp"
#include "torch/devices/cuda_driver.hpp"
#include "torch/diagnosis/flight_recorder.hpp"
#include "torch/process/launcher.hpp"

namespace pytorch_mpi::diagnosis {
namespace {

// Any other question is a group's address.
constexpr char kForRecord[] = "record";
constexpr char kForLastCall[] = "last call";
constexpr char kGroupIsGone[] = "gone";
// Every rank that fails asks all others, so the traffic grows with the square of their number.
constexpr int kMostRecordsGathered = 32;
constexpr size_t kMostRanksNamed = 8;

struct JobFacts {
  std::vector<std::string> hosts;
  std::string trace_prefix;
};

JobFacts& facts = *new JobFacts;

std::string answer(const std::string& question) {
  if (question == kForRecord) return flight_recorder::dump();
  if (question == kForLastCall) return flight_recorder::describe_last_call();
  const std::optional<uint64_t> made = flight_recorder::collectives_of(std::stoi(question));
  return made ? c10::str(*made, " ", flight_recorder::describe_last_call()) : kGroupIsGone;
}

std::string with_host(int rank) {
  return c10::str("\n  Rank ", rank, ", on ", facts.hosts.at(rank), ",");
}

std::string silent(int rank) {
  return with_host(rank) + " does not answer. It is stopped, or its host is lost or swapping.";
}

std::string first_few(const std::vector<std::string>& lines) {
  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostRanksNamed); ++i) text += lines[i];
  if (lines.size() <= kMostRanksNamed) return text;
  return c10::str(text, "\n  ", lines.size() - kMostRanksNamed, " more ranks are missing.");
}

// The error that is being explained matters more than any of ours.
template <typename Explain>
std::string if_possible(Explain explain) {
  if (facts.hosts.empty() || launcher::is_job_stopping()) return "";
  try {
    return explain();
  } catch (const std::exception& error) {
    return c10::str("\n  Looking into it has failed too: ", error.what());
  }
}

// Several ranks of a host may write the same file at once.
void write_whole(const std::filesystem::path& path, const std::string& bytes) {
  const auto partial = path.parent_path() / c10::str(".partial-", getpid(), "-of-a-record");
  std::ofstream file(partial, std::ios::binary);
  if (!(file << bytes).flush()) throw std::runtime_error("cannot write " + path.string() + ".");
  std::filesystem::rename(partial, path);
}

}  // namespace

void start(std::vector<std::string> hosts, std::string trace_prefix) {
  facts.hosts = std::move(hosts);
  facts.trace_prefix = std::move(trace_prefix);
  if (session.size == 1) return;
  inquiry::serve(answer, [] {
    cuda_driver::adopt_context();
    // Open MPI 5 aborts the job if this polls a connection to a rank that has died of the signal.
    return !launcher::is_job_stopping();
  });
}

std::string find_absentees(const MpiChannels& group, uint64_t collective) {
  const Members& members = *group.members;
  return if_possible([&]() -> std::string {
    inquiry::Texts questions;
    for (int peer = 0; peer < members.size(); ++peer) {
      if (peer != members.rank())
        questions[members.world_rank(peer)] = std::to_string(group.addresses[peer]);
    }
    const inquiry::Texts answers = inquiry::ask(questions);
    std::vector<std::string> lines;
    for (const auto& [rank, question] : questions) {
      const auto found = answers.find(rank);
      size_t digits = 0;
      if (found == answers.end()) {
        lines.push_back(silent(rank));
      } else if (found->second == kGroupIsGone) {
        lines.push_back(with_host(rank) + " has destroyed the group.");
      } else if (const uint64_t made = std::stoull(found->second, &digits); made < collective) {
        lines.push_back(c10::str(with_host(rank), " has not arrived: it has made ", made,
                                 " of the group's collectives, and this is number ", collective,
                                 ".", found->second.substr(digits)));
      }
    }
    if (!lines.empty()) return first_few(lines);
    return "\n  Every rank has made this call by now, so one was late, or its GPU or link is "
           "stuck.";
  });
}

std::string describe_ranks(const std::vector<int>& world_ranks) {
  return if_possible([&] {
    inquiry::Texts questions;
    for (const int rank : world_ranks) {
      if (rank != session.rank) questions[rank] = kForLastCall;
    }
    const inquiry::Texts answers = inquiry::ask(questions);
    std::vector<std::string> lines;
    for (const auto& [rank, question] : questions) {
      const auto found = answers.find(rank);
      lines.push_back(found == answers.end() ? silent(rank)
                                             : with_host(rank) + " is running. " + found->second);
    }
    return first_few(lines);
  });
}

// Boards share no disk, so the records come to the host on which the error is printed.
std::string write_records() {
  if (facts.trace_prefix.empty() || !flight_recorder::is_on()) return "";
  return if_possible([] {
    inquiry::Texts questions;
    for (int rank = 0; rank < session.size && session.size <= kMostRecordsGathered; ++rank) {
      if (rank != session.rank) questions[rank] = kForRecord;
    }
    inquiry::Texts records = inquiry::ask(questions);
    records[session.rank] = flight_recorder::dump();
    const auto folder = std::filesystem::path(facts.trace_prefix).parent_path();
    std::filesystem::create_directories(folder);
    for (const auto& [rank, record] : records)
      write_whole(facts.trace_prefix + std::to_string(rank), record);
    return c10::str("\n  The flight records of ", records.size(), " of ", session.size,
                    " ranks are in ", folder.string(), " on ", facts.hosts[session.rank],
                    ", for torchfrtrace.");
  });
}

}  // namespace pytorch_mpi::diagnosis
