// The extension module pytorch_mpi._C. Only pytorch_mpi itself calls it.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <numeric>
#include <string_view>

#include "executor/usage.hpp"
#include "group/diagnosis.hpp"
#include "group/interrupts.hpp"
#include "group/lazy_views.hpp"
#include "group/pending_calls.hpp"
#include "group/process_group.hpp"
#include "mpi/meeting.hpp"
#include "store/store.hpp"

#ifdef PYTORCH_MPI_TORCH_INTERNALS_ID
static_assert(std::string_view(PYBIND11_INTERNALS_ID) == PYTORCH_MPI_TORCH_INTERNALS_ID,
              "This pybind11 cannot share types with PyTorch's. Install the version that PyTorch "
              "was built with. PyTorch has " PYTORCH_MPI_TORCH_INTERNALS_ID
              " and this build has " PYBIND11_INTERNALS_ID);
#endif

namespace pytorch_mpi {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename Step>
auto while_making_a_group(Step step) {
  try {
    return step();
  } catch (const CommunicationError& error) {
    interrupts::raise_if_noticed();
    const auto* timeout = dynamic_cast<const TimeoutError*>(&error);
    std::rethrow_exception(
        backend_error("making a group", std::current_exception(),
                      timeout ? diagnosis::describe_ranks(timeout->awaited) : ""));
  }
}

std::vector<int> all_ranks() {
  std::vector<int> ranks(runtime::size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<std::string> gather_from_world(const std::string& text, Duration timeout) {
  MpiMembers world(all_ranks());
  return while_making_a_group([&] { return Meeting(world, timeout).exchange(text); });
}

c10::intrusive_ptr<ProcessGroup> make_group(const std::vector<int>& ranks, Duration timeout,
                                            size_t chunk_bytes, bool direct_device_path,
                                            bool streams_wait, bool log, Compression compression,
                                            bool cpu_as_nccl, bool accelerator_as_nccl) {
  const Settings settings{chunk_bytes, direct_device_path, streams_wait,       log,
                          compression, cpu_as_nccl,        accelerator_as_nccl};
  const auto connection = while_making_a_group([&] {
    return std::make_shared<Connection>(ranks.empty() ? all_ranks() : ranks, settings, timeout);
  });
  return c10::make_intrusive<ProcessGroup>(connection, settings, timeout);
}

// Sends and receives end in any order, and so may a handle that joins several calls.
std::optional<int> group_of_collective(const c10d::Work& handle) {
  const auto* work = dynamic_cast<const Work*>(&handle);
  if (!work || !work->group) return std::nullopt;
  const c10d::OpType type = work->retrieveOpType();
  if (c10d::isP2POp(type) || type == c10d::OpType::COALESCED) return std::nullopt;
  return work->group->address;
}

py::dict read_usage() {
  const auto seconds = [](Clock::rep ticks) {
    return std::chrono::duration<double>(Clock::duration(ticks)).count();
  };
  return py::dict(py::arg("waiting") = seconds(usage.waiting),
                  py::arg("transferring") = seconds(usage.transferring),
                  py::arg("bytes") = usage.bytes.load(),
                  py::arg("compressed_bytes") = usage.compressed_bytes.load());
}

}  // namespace
}  // namespace pytorch_mpi

PYBIND11_MODULE(_C, module) {
  using namespace pytorch_mpi;
  using py::arg;

  pass_lazy_views_through();
  interrupts::install();
  runtime::check_for_unheard_failures = pending_calls::check_for_unheard_failures;

  py::class_<ProcessGroup, c10d::Backend, c10::intrusive_ptr<ProcessGroup>>(module, "ProcessGroup")
      .def_property_readonly("options", &ProcessGroup::getBackendOptions)
      .def("abort", &ProcessGroup::abort)
      .def("_shutdown", &ProcessGroup::shutdown)
      .def("_acts_as_nccl", &ProcessGroup::acts_as_nccl)
      .def("_join", &ProcessGroup::join_handles, WithoutGil())
      .def("_set_default_timeout", &ProcessGroup::setTimeout)
      .def("_get_sequence_number_for_group", &ProcessGroup::getSequenceNumberForGroup);
  module.def("behind_later_calls", CollectiveQueue::behind_later_calls, WithoutGil());
  module.def("catch_up_with_callback", CollectiveQueue::catch_up_with_callback, WithoutGil());
  module.def("group_of_collective", group_of_collective);
  py::class_<CallbackTurn>(module, "CallbackTurn", py::module_local())
      .def(py::init<std::optional<int>>())
      .def_property_readonly("group", &CallbackTurn::group)
      .def("__enter__", &CallbackTurn::enter)
      .def("__exit__", [](CallbackTurn& turn, const py::args&) { turn.leave(); });
  module.def("finish_calls_on_accelerator", pending_calls::finish_on_accelerator, WithoutGil());
  py::enum_<Compression> compression(module, "Compression", py::module_local());
  for (size_t value = 0; value < std::size(kCompressionNames); ++value)
    compression.value(kCompressionNames[value], static_cast<Compression>(value));
  module.def("make_group", make_group, WithoutGil(), arg("ranks"), arg("timeout"),
             arg("chunk_bytes"), arg("direct_device_path"), arg("streams_wait"), arg("log"),
             arg("compression"), arg("cpu_as_nccl"), arg("accelerator_as_nccl"));

  module.def("start", runtime::start, WithoutGil());
  module.def("rank", runtime::rank);
  module.def("size", runtime::size);
  module.def("is_one_machine", runtime::is_one_machine);
  module.def("all_gather_text", gather_from_world, WithoutGil());
  module.def("prepare_for_exit", runtime::prepare_for_exit, WithoutGil());
  // With the GIL, so that the other threads of a program that has called os._exit stand still.
  module.def("finish", runtime::finish);
  module.def("exit_when_closed", runtime::exit_when_closed);
  module.def("end_job_after", runtime::end_job_after);
  module.def("set_stopping_socket", runtime::set_stopping_socket);

  module.def("start_diagnosis", diagnosis::start);
  module.def("set_flight_recorder_capacity", flight_recorder::set_capacity);
  module.def("dump_flight_recorder", [] { return py::bytes(flight_recorder::dump()); });
  module.def("count_usage", [](bool is_on) { usage.is_counted = is_on; });
  module.def("read_usage", read_usage);

  module.def("serve_store", serve_store);
  module.def("open_store", open_store);
}
