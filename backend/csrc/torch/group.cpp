#include "torch/group.hpp"

#include <cmath>

#include "torch/diagnosis/diagnosis.hpp"

namespace pytorch_mpi {
namespace {

std::string describe(CallKind kind, const Schedule& schedule, const Topology& topology) {
  const MachineMap& map = topology.machine_map;
  const std::string text = c10::str(name_of(kind), " of ", map.size(), " ranks: ", schedule.name(),
                                    ", in pieces of up to ", schedule.piece_bytes, " bytes");
  if (map.machines() == 1) return text;
  const int links = topology.speeds.links;
  const std::string joined = (topology.is_cabled ? " along cables" : "") +
                             (links > 1 ? c10::str(" over ", links, " links") : "");
  const std::string pace = topology.speeds.outruns_cores
                               ? "in lockstep"
                               : c10::str("with ", schedule.pieces_in_flight, " pieces in flight");
  return c10::str(text, ", between ", map.machines(), " machines", joined, " at ",
                  std::lround(topology.speeds.rate * 8e-6), " Mbit/s and ",
                  std::lround(topology.speeds.delay * 1e6), " us, ", pace,
                  ", compression: ", kCodecNames[static_cast<int>(schedule.codec)]);
}

}  // namespace

Group::Group(std::shared_ptr<MpiChannels> its_channels, Settings settings)
    : channels(std::move(its_channels)),
      settings(settings),
      address(channels->addresses[members().rank()]),
      record(flight_recorder::add_group(address, members().world_ranks())),
      communicator({channels, session.gate, name_type, {record}, cuda_driver::adopt_context},
                   settings.chunk_bytes) {}

void Group::log_once(const std::string& line) {
  const std::lock_guard lock(log_mutex_);
  if (logged_.insert(line).second) log_line(line);
}

void Group::label(Call& part, const CallOrder& order) {
  part.origin = callback_numbers_.origin_of(order, address);
  if (!settings.log || members().size() == 1) return;
  const Topology& topology = channels->topology;
  log_once(describe(part.signature.kind, choose(part, members().rank(), topology), topology));
}

std::exception_ptr Group::explain_collective(const Request& request, bool is_fatal) const try {
  if (request.error()) std::rethrow_exception(request.error());
  return nullptr;
} catch (const EarlierFailure& error) {
  return backend_error(request.name() + " cannot run in this group, where an earlier call",
                       error.cause);
} catch (const OutOfStepError& error) {
  // A handler that is meant for other errors, such as a lack of memory, must not hide this one.
  if (is_fatal) {
    process_exit::set_failure_exit_status(c10::str(
        request.name(), " has failed: ", error.what(),
        "\nAs with NCCL, this process will exit with a non-zero status. If the program recovers "
        "from such errors, set TORCH_NCCL_ASYNC_ERROR_HANDLING=0."));
  }
  const bool has_timed_out = dynamic_cast<const TimeoutError*>(&error);
  const std::string absentees =
      has_timed_out ? diagnosis::find_absentees(*channels, record->started) : "";
  return backend_error(request.name(), request.error(), absentees + diagnosis::write_records());
} catch (const std::exception&) {
  return backend_error(request.name(), request.error());
}

std::exception_ptr Group::explain_transfer(const Request& request) try {
  if (request.error()) std::rethrow_exception(request.error());
  return nullptr;
} catch (const TimeoutError& error) {
  return backend_error(request.name(), request.error(), diagnosis::describe_ranks(error.awaited));
} catch (const std::exception&) {
  return backend_error(request.name(), request.error());
}

}  // namespace pytorch_mpi
