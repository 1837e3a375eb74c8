#include "torch/process/interrupts.hpp"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <optional>

#include "torch/process/exit.hpp"

namespace pytorch_mpi::interrupts {
namespace {

namespace py = pybind11;

thread_local bool noticed = false;

// A handler of the program's own may communicate, so it runs only after the call, as others do.
bool has_default_handler() {
  const py::module_ signal = py::module_::import("_signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

bool notice() {
  // Each look takes the GIL, for which a busy program makes it wait.
  constexpr Duration kLookEvery{200};
  thread_local Clock::time_point last_look;
  if (noticed || Clock::now() - last_look < kLookEvery) return noticed;
  last_look = Clock::now();
  const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread || process_exit::interpreter_gate().is_closed()) return false;
  const py::gil_scoped_acquire gil;
  if (!PyOS_InterruptOccurred()) return false;
  noticed = has_default_handler();
  if (!noticed) PyErr_SetInterrupt();
  return noticed;
}

}  // namespace

void install() {
  is_interrupted = notice;
}

void raise_if_noticed() {
  if (!std::exchange(noticed, false)) return;
  const py::gil_scoped_acquire gil;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw py::error_already_set();
}

void run_without_gil(const std::function<void()>& action) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  action();
}

bool is_handling_exception() {
  const py::gil_scoped_acquire gil;
  return !py::module_::import("sys").attr("exc_info")()[py::int_(0)].is_none();
}

}  // namespace pytorch_mpi::interrupts
