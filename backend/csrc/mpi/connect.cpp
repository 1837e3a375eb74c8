#include "mpi/connect.hpp"

#include <cstdlib>

#include "core/schedules/schedule.hpp"
#include "core/transports/shared_memory.hpp"
#include "core/transports/shared_queues.hpp"
#include "mpi/handshake.hpp"
#include "mpi/measurement.hpp"
#include "mpi/transport.hpp"

namespace pytorch_mpi {
namespace {

struct Greeting {
  int32_t machine;
  int32_t address;
  bool saturates_float8;
  Compression compression;
  Speeds speeds;
  SharedMemory::Address memory;  // Rank 0's.
};

// Once a group of all ranks has measured them, later groups need not.
std::atomic<const Speeds*> speeds_of_world{nullptr};

// Unlike the other variables it may differ between ranks, since each can decline for itself.
bool is_shared_memory_switched_off() {
  const char* value = std::getenv("PYTORCH_MPI_SHARED_MEMORY");
  return value && std::strcmp(value, "0") == 0;
}

void require_same_compression(const std::vector<Greeting>& greetings, const Members& members) {
  const auto setting_of = [&](int rank) {
    return kCompressionNames[static_cast<int>(greetings[rank].compression)] +
           (" on " + name_ranks({members.world_rank(rank)}));
  };
  for (int rank = 1; rank < members.size(); ++rank) {
    if (greetings[rank].compression == greetings[0].compression) continue;
    throw CommunicationError("PYTORCH_MPI_COMPRESSION is " + setting_of(0) + " but " +
                             setting_of(rank) +
                             ". Give every rank the same value, as with `mpirun -x`.");
  }
}

// In the order of the cables, or else of the machines' first ranks.
MachineMap map_machines(const std::vector<Greeting>& greetings) {
  const Cabling* cabling = relay::cabling();
  std::vector<int> names;
  for (const Greeting& greeting : greetings) {
    const auto is_there = [&](const Greeting& other) { return other.machine == greeting.machine; };
    const int first =
        std::find_if(greetings.begin(), greetings.end(), is_there) - greetings.begin();
    names.push_back(cabling ? cabling->place_in_walk(greeting.machine) : first);
  }
  return MachineMap(names);
}

}  // namespace

std::shared_ptr<MpiChannels> connect(const std::vector<int>& world_ranks,
                                     const GroupOptions& options, Duration timeout) {
  const auto channels = std::make_shared<MpiChannels>();
  channels->members = std::make_unique<MpiMembers>(world_ranks);
  auto& members = static_cast<MpiMembers&>(*channels->members);
  Topology& topology = channels->topology;
  const int rank = members.rank(), size = members.size();
  // Only MPI can read device memory, and a rank cannot know where the others' tensors are.
  const bool may_share = size > 1 && size <= SharedQueues::kMostRanks &&
                         !options.direct_device_path && !is_shared_memory_switched_off();
  const size_t memory_bytes = SharedQueues::memory_bytes(size);
  std::shared_ptr<SharedMemory> memory;
  if (may_share && rank == 0) memory = SharedMemory::create(memory_bytes);

  Handshake handshake(members, timeout);
  const std::vector<Greeting> greetings = handshake.exchange_values(Greeting{
      session.ranks_on_this_machine[0], runtime::new_address(Lanes::tags_for_an_address()),
      options.saturates_float8, options.compression, speeds_of_world ? *speeds_of_world : Speeds{},
      memory ? memory->address() : SharedMemory::Address{}});
  require_same_compression(greetings, members);
  topology.compression = options.compression;
  std::vector<int>& addresses = channels->addresses;
  std::vector<Speeds> speeds;
  for (const Greeting& greeting : greetings) {
    speeds.push_back(greeting.speeds);
    addresses.push_back(greeting.address);
    channels->all_saturate_float8 &= greeting.saturates_float8;
  }
  topology.machine_map = map_machines(greetings);
  topology.is_cabled = relay::cabling() && topology.machine_map.machines() > 1;
  if (topology.machine_map.machines() > 1) topology.speeds = slowest_of(speeds);
  if (!may_share || topology.machine_map.machines() > 1) {
    memory.reset();
  } else if (rank != 0) {
    memory = SharedMemory::attach(greetings[0].memory, memory_bytes);
  }
  // This round also shows that the others have not left since they greeted.
  const std::vector<char> can_share = handshake.exchange_values<char>(memory != nullptr);
  topology.shares_memory = std::count(can_share.begin(), can_share.end(), true) == size;
  topology.largest_piece = options.chunk_bytes.value_or(kLargestPiece);

  members.set_addresses(addresses);
  using Traffic = MpiTransport::Traffic;
  if (topology.shares_memory) {
    memory->stop_offering();
    topology.largest_piece = std::min(topology.largest_piece, SharedQueues::kSlotBytes);
    channels->for_collectives = std::make_unique<SharedQueues>(
        std::shared_ptr<std::byte>(memory, memory->data()), rank, size);
  } else {
    auto transport = std::make_unique<MpiTransport>(session.for_collectives, members, addresses,
                                                    Traffic::kCollectives);
    if (topology.machine_map.machines() > 1 && topology.speeds.rate == 0) {
      topology.speeds =
          measure_speeds(handshake, members, topology.machine_map, *transport, timeout);
      if (size == session.size) speeds_of_world = new Speeds(topology.speeds);
    }
    // Shorter pieces gain nothing from lockstep.
    topology.speeds.outruns_cores &=
        options.chunk_bytes.value_or(SIZE_MAX) >= kLargestPieceInLockstep;
    if (topology.speeds.outruns_cores) topology.largest_piece = kLargestPieceInLockstep;
    transport->adapt_to(topology);
    channels->for_collectives = std::move(transport);
  }
  auto transport = std::make_unique<MpiTransport>(session.for_transfers, members, addresses,
                                                  Traffic::kTransfers);
  transport->adapt_to(topology);
  channels->for_transfers = std::move(transport);
  return channels;
}

}  // namespace pytorch_mpi
