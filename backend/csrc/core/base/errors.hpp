#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace pytorch_mpi {

struct CommunicationError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The ranks have not all made the same calls.
struct OutOfStepError : CommunicationError {
  using CommunicationError::CommunicationError;
};

struct TimeoutError : OutOfStepError {
  TimeoutError(const std::string& text, std::vector<int> awaited)
      : OutOfStepError(text), awaited(std::move(awaited)) {}
  std::vector<int> awaited;  // World ranks.
};

inline std::exception_ptr failure(const std::string& cause) {
  return std::make_exception_ptr(CommunicationError(cause));
}

constexpr char kNoThread[] = "no thread could be started. Raise the limit on processes or memory.";
constexpr char kInterrupted[] = "it was interrupted.";

// What went wrong, in words.
inline std::string what_of(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const std::exception& thrown) {
  return thrown.what();
}

// "rank 3", or "ranks 1, 2".
inline std::string name_ranks(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) text += (i ? ", " : "") + std::to_string(ranks[i]);
  return text;
}

}  // namespace pytorch_mpi
