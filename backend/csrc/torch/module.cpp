// The extension module pytorch_mpi._C. Only pytorch_mpi itself calls it.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <numeric>
#include <string_view>

#include "core/codecs/speed.hpp"
#include "mpi/handshake.hpp"
#include "mpi/relay.hpp"
#include "torch/calls/lazy_views.hpp"
#include "torch/devices/cuda_driver.hpp"
#include "torch/diagnosis/diagnosis.hpp"
#include "torch/pending_calls.hpp"
#include "torch/process/interrupts.hpp"
#include "torch/process/launcher.hpp"
#include "torch/process_group.hpp"
#include "torch/store.hpp"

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
    process_exit::park_if_interpreter_is_gone();
    interrupts::raise_if_noticed();
    const auto* timeout = dynamic_cast<const TimeoutError*>(&error);
    std::rethrow_exception(
        backend_error("making a group", std::current_exception(),
                      timeout ? diagnosis::describe_ranks(timeout->awaited) : ""));
  }
}

std::vector<int> all_ranks() {
  std::vector<int> ranks(session.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<std::string> gather_from_world(const std::string& text, Duration timeout) {
  MpiMembers world(all_ranks());
  return while_making_a_group([&] { return Handshake(world, timeout).exchange(text); });
}

c10::intrusive_ptr<ProcessGroup> make_group(const std::vector<int>& ranks, Duration timeout,
                                            std::optional<size_t> chunk_bytes,
                                            bool direct_device_path, bool streams_wait, bool log,
                                            Compression compression, bool cpu_as_nccl,
                                            bool accelerator_as_nccl) {
  const Settings settings{chunk_bytes.value_or(kLargestPiece),
                          direct_device_path,
                          streams_wait,
                          log,
                          cpu_as_nccl,
                          accelerator_as_nccl};
  const GroupOptions options{chunk_bytes, direct_device_path, compression,
                             pytorch_saturates_float8()};
  auto channels = while_making_a_group(
      [&] { return connect(ranks.empty() ? all_ranks() : ranks, options, timeout); });
  return c10::make_intrusive<ProcessGroup>(std::make_shared<Group>(std::move(channels), settings),
                                           timeout);
}

void start_relay(std::vector<int> hosts, const std::vector<std::vector<std::string>>& cables) {
  relay::start({std::move(hosts), cables}, [] {
    cuda_driver::adopt_context();
    return launcher::may_relay();
  });
}

// Sends and receives end in any order, and so may a handle that joins several calls.
std::optional<FutureSource> source_of(const c10d::Work& handle) {
  const auto* work = dynamic_cast<const Work*>(&handle);
  if (!work || !work->is_collective()) return std::nullopt;
  return FutureSource{work->group, work->group->address, work->order.sequence, work->devices()};
}

// What callback_order.py needs.
void define_callbacks(py::module_& module) {
  module.def("source_of", source_of);
  py::class_<FutureSource>(module, "FutureSource", py::module_local())
      .def("run_callbacks_elsewhere", &FutureSource::run_callbacks_elsewhere)
      .def_readonly("group", &FutureSource::address)
      .def_readonly("devices", &FutureSource::devices);
  py::class_<Callback>(module, "Callback", py::module_local())
      .def(py::init<std::optional<FutureSource>, bool>())
      .def_property_readonly("source", [](const Callback& self) { return self.source(); })
      .def_property_readonly("holds_position", &Callback::holds_position)
      .def("may_start", &Callback::may_start)
      .def("__lt__",
           [](const Callback& self, const Callback& other) {
             return self.source()->sequence.end() < other.source()->sequence.end();
           })
      .def("__enter__", &Callback::enter)
      .def("__exit__", [](Callback& self, const py::args&) { self.leave(); });
  module.def("set_callback_runner", [](const py::function& run) {
    Callback::run_ready = [run](int group) {
      if (const auto pass = process_exit::interpreter_gate().enter()) {
        const py::gil_scoped_acquire gil;
        run(group);
      }
    };
  });
  module.def("while_blocked", [](const py::function& wait) {
    CallbackScope::catch_up();
    return CallbackThread::while_blocked(wait);
  });
}

py::dict read_usage() {
  const auto seconds = [](Clock::rep ticks) {
    return std::chrono::duration<double>(Clock::duration(ticks)).count();
  };
  return py::dict(py::arg("waiting") = seconds(usage.waiting),
                  py::arg("transferring") = seconds(usage.transferring),
                  py::arg("bytes") = usage.bytes.load(),
                  py::arg("compressed_bytes") = usage.compressed_bytes.load(),
                  py::arg("link_rate") = usage.link_rate.load(),
                  py::arg("link_delay") = usage.link_delay.load());
}

// What the lossless codec leaves of a contiguous CPU tensor.
size_t coded_bytes(const at::Tensor& sample) {
  const Span piece{static_cast<std::byte*>(sample.data_ptr()), sample.nbytes()};
  std::vector<std::byte> room(piece.size);
  const Coding coding{Codec::kLossless, static_cast<size_t>(sample.element_size())};
  return codecs::Coder().encode(piece, coding, {room.data(), room.size()}).value_or(piece).size;
}

}  // namespace
}  // namespace pytorch_mpi

PYBIND11_MODULE(_C, module) {
  using namespace pytorch_mpi;
  using py::arg;

  lazy_views::install();
  interrupts::install();

  py::class_<ProcessGroup, c10d::Backend, c10::intrusive_ptr<ProcessGroup>>(module, "ProcessGroup")
      .def_property_readonly("options", &ProcessGroup::getBackendOptions)
      .def("abort", &ProcessGroup::abort)
      .def("_shutdown", &ProcessGroup::shutdown)
      .def("_acts_as_nccl", &ProcessGroup::acts_as_nccl)
      .def("_join", &ProcessGroup::join_handles, WithoutGil())
      .def("_set_default_timeout", &ProcessGroup::setTimeout)
      .def("_get_sequence_number_for_group", &ProcessGroup::getSequenceNumberForGroup);
  define_callbacks(module);
  module.def("finish_calls_on_accelerator", pending_calls::finish_on_accelerator, WithoutGil());
  py::enum_<Compression> compression(module, "Compression", py::module_local());
  for (size_t value = 0; value < std::size(kCompressionNames); ++value)
    compression.value(kCompressionNames[value], static_cast<Compression>(value));
  module.def("make_group", make_group, WithoutGil(), arg("ranks"), arg("timeout"),
             arg("chunk_bytes"), arg("direct_device_path"), arg("streams_wait"), arg("log"),
             arg("compression"), arg("cpu_as_nccl"), arg("accelerator_as_nccl"));

  module.def("start", process_exit::start_mpi, WithoutGil());
  module.def("start_relay", start_relay);
  module.def("rank", [] { return session.rank; });
  module.def("size", [] { return session.size; });
  module.def("machine", [] { return session.ranks_on_this_machine[0]; });
  module.def("is_one_machine",
             [] { return int(session.ranks_on_this_machine.size()) == session.size; });
  module.def("all_gather_text", gather_from_world, WithoutGil());
  module.def("prepare_for_exit", process_exit::prepare, WithoutGil());
  // With the GIL, so that the other threads of a program that has called os._exit stand still.
  module.def("finish", process_exit::finish);
  module.def("exit_when_closed", launcher::exit_when_closed);
  module.def("end_job_after", process_exit::end_job_after);
  module.def("set_stopping_socket",
             [](const std::string& name) { launcher::stopping_socket = name; });

  module.def("start_diagnosis", diagnosis::start);
  module.def("set_flight_recorder_capacity", flight_recorder::set_capacity);
  module.def("dump_flight_recorder", [] { return py::bytes(flight_recorder::dump()); });
  module.def("count_usage", [](bool is_on) { usage.is_counted = is_on; });
  module.def("read_usage", read_usage);
  module.def("coded_bytes", coded_bytes);
  module.def("measure_codec_speed", codecs::measure_speed);

  module.def("serve_store", serve_store);
  module.def("open_store", [](LazyStore::FindHost find_host, uint16_t port, Duration timeout) {
    return c10::intrusive_ptr<c10d::Store>(
        c10::make_intrusive<LazyStore>(*new auto(find_host), port, timeout));
  });
}
