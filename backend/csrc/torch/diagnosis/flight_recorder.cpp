#include "torch/diagnosis/flight_recorder.hpp"

#include <torch/csrc/jit/serialization/pickler.h>

#include <cmath>

#include "mpi/runtime.hpp"

namespace pytorch_mpi::flight_recorder {
namespace {

using WallClock = std::chrono::system_clock;
using Dict = c10::impl::GenericDict;
using List = c10::impl::GenericList;
using Groups = std::map<int, std::shared_ptr<GroupRecord>>;

// Each pins a hole in the heap, so a program that makes a group for every step must not keep all.
constexpr int kMostDestroyedGroups = 16;

// Several tensors count as one flat one, which is what the analyser expects of an all-gather.
struct Shape {
  std::optional<c10::ScalarType> type;
  c10::SmallVector<int64_t, 5> sizes;

  void set(const Tensors& tensors) {
    type.reset();
    if (tensors.empty()) return;
    type = tensors[0].scalar_type();
    sizes.assign(tensors[0].sizes().begin(), tensors[0].sizes().end());
    if (tensors.size() == 1) return;
    sizes.assign(1, 0);
    for (const at::Tensor& tensor : tensors) sizes[0] += tensor.numel();
  }
};

struct Entry {
  uint64_t id = 0;
  uint64_t number;  // In its group, from 1. Zero until it has ended.
  int group;        // Its address.
  CallType kind;
  Shape input, output;
  Duration timeout;
  WallClock::time_point created;
  bool has_ended, has_succeeded;
};

struct Recorder {
  std::mutex mutex;
  size_t capacity = 0;
  uint64_t recorded = 0;
  std::vector<Entry> ring;
  Groups groups;
  std::optional<CallType> last_kind;
  WallClock::time_point last_time;
};

// Never destroyed: exit handlers and detached threads outlive static objects.
Recorder& recorder = *new Recorder;

// Null if it has none, or no longer. Hold the mutex.
Entry* entry_of(const Request& request) {
  const size_t index = is_on() ? (request.id - 1) % recorder.capacity : SIZE_MAX;
  return index < recorder.ring.size() && recorder.ring[index].id == request.id
             ? &recorder.ring[index]
             : nullptr;
}

// The analyser refuses the names of backends and operations that it does not know.
std::string name_for_analyser(CallType kind) {
  if (kind.type == c10d::OpType::BARRIER) return "nccl:all_reduce_barrier";
  if (kind.type == c10d::OpType::_ALLREDUCE_SPARSE) return "nccl:all_reduce";
  return std::string("nccl:") + kind.name();
}

Dict new_dict() {
  return Dict(c10::AnyType::get(), c10::AnyType::get());
}
List new_list() {
  return List(c10::AnyType::get());
}

void insert_shape(Dict& dict, const std::string& role, const Shape& shape) {
  List shapes = new_list(), sizes = new_list(), types = new_list();
  if (shape.type) {
    for (const int64_t size : shape.sizes) sizes.push_back(size);
    shapes.push_back(sizes);
    types.push_back(c10::toString(*shape.type));
  }
  dict.insert(role + "_sizes", shapes);
  dict.insert(role + "_dtypes", types);
}

Dict to_dict(const Entry& entry, const GroupRecord& group) {
  Dict dict = new_dict();
  const auto collective = static_cast<int64_t>(entry.number);
  dict.insert("record_id", static_cast<int64_t>(entry.id - 1));
  dict.insert("pg_id", group.address);
  dict.insert("process_group", std::tuple(group.name, group.description));
  dict.insert("collective_seq_id", collective);
  dict.insert("op_id", collective);
  dict.insert("p2p_seq_id", 0);
  dict.insert("is_p2p", false);
  dict.insert("profiling_name", name_for_analyser(entry.kind));
  dict.insert("time_created_ns",
              std::chrono::nanoseconds(entry.created.time_since_epoch()).count());
  dict.insert("time_discovered_started_ns", c10::IValue());
  dict.insert("time_discovered_completed_ns", c10::IValue());
  dict.insert("timeout_ms", entry.timeout.count());
  dict.insert("state", entry.has_succeeded ? "completed" : "scheduled");
  dict.insert("retired", entry.has_ended);
  dict.insert("thread_id", "");
  dict.insert("thread_name", "");
  dict.insert("frames", new_list());
  insert_shape(dict, "input", entry.input);
  insert_shape(dict, "output", entry.output);
  return dict;
}

Dict to_dict(const GroupRecord& group) {
  Dict dict = new_dict();
  dict.insert("name", group.name);
  dict.insert("desc", group.description);
  dict.insert("ranks", "[" + c10::Join(", ", group.world_ranks) + "]");
  return dict;
}

}  // namespace

void set_capacity(size_t entries) {
  recorder.capacity = entries;
}
bool is_on() {
  return recorder.capacity > 0;
}

std::shared_ptr<GroupRecord> add_group(int address, std::vector<int> world_ranks) {
  const auto group = std::make_shared<GroupRecord>();
  group->address = address;
  group->world_ranks = std::move(world_ranks);
  const std::lock_guard lock(recorder.mutex);
  const auto is_destroyed = [](const auto& each) { return each.second.use_count() == 1; };
  Groups& groups = recorder.groups;
  while (std::count_if(groups.begin(), groups.end(), is_destroyed) > kMostDestroyedGroups)
    groups.erase(std::find_if(groups.begin(), groups.end(), is_destroyed));
  groups[address] = group;
  return group;
}

uint64_t add_collective(GroupRecord& group, const TensorCall& call, Duration timeout) {
  const std::lock_guard lock(recorder.mutex);
  recorder.last_kind = call.kind;
  recorder.last_time = WallClock::now();
  ++group.made;
  const uint64_t id = ++recorder.recorded;
  if (!is_on()) return id;
  const size_t index = (id - 1) % recorder.capacity;
  if (index >= recorder.ring.size()) recorder.ring.resize(index + 1);
  Entry& entry = recorder.ring[index];
  entry.id = id;
  entry.number = 0;
  entry.group = group.address;
  entry.kind = call.kind;
  entry.input.set(call.tensors_read());
  entry.output.set(call.outputs);
  entry.timeout = timeout;
  entry.created = recorder.last_time;
  entry.has_ended = entry.has_succeeded = false;
  return id;
}

// Where a stream waits, each part of a collective is a request, and they share its id.
void GroupRecord::on_start(const Request& request) {
  if (latest_id == request.id) return;
  started.store(started + 1, std::memory_order_release);
  latest_id.store(request.id, std::memory_order_release);
}

void GroupRecord::on_end(const Request& request) {
  const std::lock_guard lock(recorder.mutex);
  if (Entry* entry = entry_of(request)) {
    if (latest_id == request.id) entry->number = started;
    entry->has_ended = true;
    entry->has_succeeded = !request.error();
  }
}

void note_transfer(CallType kind) {
  const std::lock_guard lock(recorder.mutex);
  recorder.last_kind = kind;
  recorder.last_time = WallClock::now();
}

std::optional<uint64_t> collectives_of(int address) {
  const std::lock_guard lock(recorder.mutex);
  const auto found = recorder.groups.find(address);
  if (found == recorder.groups.end()) return std::nullopt;
  return found->second->made.load();
}

std::string describe_last_call() {
  const std::lock_guard lock(recorder.mutex);
  if (!recorder.last_kind) return "It has made no call yet.";
  const std::chrono::duration<double> age = WallClock::now() - recorder.last_time;
  return c10::str("Its last call was ", recorder.last_kind->name(), ", ",
                  std::round(10 * age.count()) / 10, " s ago.");
}

std::string dump() {
  std::vector<Entry> ring;
  Groups known;
  std::map<int, uint64_t> numbered;
  if (!session.is_forked_child) {  // The mutex may have been copied locked.
    const std::lock_guard lock(recorder.mutex);
    ring = recorder.ring;
    known = recorder.groups;
    for (const auto& [address, group] : known) {
      numbered[address] = group->started;
      for (Entry& entry : ring)
        entry.number = entry.id == group->latest_id ? numbered[address] : entry.number;
    }
  }
  std::sort(ring.begin(), ring.end(), [](const Entry& a, const Entry& b) { return a.id < b.id; });
  List entries = new_list();
  Dict groups = new_dict(), whole = new_dict();
  for (Entry& entry : ring) {
    if (entry.id == 0 || !known.count(entry.group)) continue;
    if (entry.number == 0) entry.number = ++numbered[entry.group];
    const GroupRecord& group = *known[entry.group];
    entries.push_back(to_dict(entry, group));
    if (!groups.contains(group.name)) groups.insert(group.name, to_dict(group));
  }
  whole.insert("version", "2.10");
  whole.insert("comm_lib_version", "pytorch-mpi");
  whole.insert("pg_config", groups);
  whole.insert("pg_status", new_dict());
  whole.insert("entries", entries);

  std::string bytes;
  torch::jit::Pickler pickler([&](const char* part, size_t size) { bytes.append(part, size); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(whole);
  pickler.stop();
  return bytes;
}

}  // namespace pytorch_mpi::flight_recorder
