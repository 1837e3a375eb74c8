// Errors as the program gets them.
#pragma once

#include <c10/util/Exception.h>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {

inline std::string message_of(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const c10::Error& torch_error) {
  return torch_error.what_without_backtrace();
} catch (const std::exception& other) {
  return other.what();
}

// "<what> failed on rank N: <cause>", as the exception type that PyTorch uses for backends.
inline std::exception_ptr backend_error(const std::string& what, const std::exception_ptr& cause,
                                        const std::string& findings = "") {
  const std::string message =
      c10::str(what, " failed on rank ", session.rank, ": ", message_of(cause), findings);
  return std::make_exception_ptr(
      c10::DistBackendError({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, message));
}

// Writes one line to stderr, prefixed with this rank.
inline void log_line(const std::string& message) {
  const std::string who = session.has_started ? c10::str(" rank ", session.rank) : "";
  std::fputs(("pytorch-mpi" + who + ": " + message + "\n").c_str(), stderr);
}

}  // namespace pytorch_mpi
