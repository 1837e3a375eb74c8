#include "core/executor/copy_plan.hpp"

#include <map>
#include <queue>
#include <set>

namespace pytorch_mpi {
namespace {

// With the full window a block has 1 MiB, which takes a GPU far longer than starting its copy.
constexpr size_t kBlocksInWindow = 32;
constexpr size_t kSlotAlignment = 64;

struct Block {
  Span bytes;
  bool is_written;
  size_t first_use;
  size_t last_use = 0;
  size_t last_write = 0;
  size_t sent_after = 0;  // The transport no longer reads it after so many uses.
  size_t copy = 0;        // Its index among the downloads, or among the uploads.
  size_t slot = 0;
  const Block* predecessor = nullptr;  // In that slot.

  // A piece stays the executor's current one until the next use replaces it.
  size_t free_after() const { return std::max(last_use + 2, sent_after); }
};

// The blocks of one call, in the order of their first uses.
class Blocks {
 public:
  struct Access {
    size_t block;
    size_t offset;
  };

  Blocks(const Call& call, int ranks, size_t least_bytes)
      : least_bytes_(least_bytes), recent_uses_(4 * ranks) {
    for (const Spans& spans : {call.inputs, call.outputs, Spans{call.input, call.output}}) {
      for (const Span span : spans) span_ends_.insert(span.data + span.size);
    }
  }

  void read(Span span, size_t use) {
    // What the call has written is read where the host put it.
    for (const bool is_written : {true, false}) {
      Block* block = holding(span, is_written);
      if (!block) continue;
      // Inputs can overlap, and a block must not stay for a reader that comes much later.
      if (is_written || use - block->last_use <= recent_uses_) return note(*block, span, use);
    }
    note(grow_or_add(span, false, use), span, use);
  }

  // Returns whether the call has not written that span before.
  bool write(Span span, size_t use) {
    Block* const written = holding(span, true);
    Block& block = written ? *written : grow_or_add(span, true, use);
    block.last_write = use;
    note(block, span, use);
    return !written;
  }

  // The current piece is sent, which is that of the latest access if it is in the window at all.
  void send_in_place(int peer, size_t use, size_t most_unsent) {
    if (accesses.empty()) return;
    std::queue<size_t>& unsent = unsent_[peer];
    unsent.push(accesses.back().block);
    if (unsent.size() <= most_unsent) return;
    all[unsent.front()].sent_after = use + 1;
    unsent.pop();
  }
  // The last messages to each peer are waited for only when the call ends.
  void hold_the_unsent() {
    for (auto& [peer, unsent] : unsent_) {
      for (; !unsent.empty(); unsent.pop()) all[unsent.front()].sent_after = SIZE_MAX;
    }
  }

  std::vector<Block> all;
  std::vector<Access> accesses;

 private:
  Block* last_from(std::byte* address, bool is_written) {
    const auto after = by_start_[is_written].upper_bound(address);
    return after == by_start_[is_written].begin() ? nullptr : &all[std::prev(after)->second];
  }

  Block* holding(Span span, bool is_written) {
    Block* block = last_from(span.data, is_written);
    return block && span.data + span.size <= block->bytes.data + block->bytes.size ? block
                                                                                   : nullptr;
  }

  Block& grow_or_add(Span span, bool is_written, size_t use) {
    Block* block = last_from(span.data, is_written);
    // Tensors that are neighbours can lie in two allocations, which one copy may not span.
    if (block && block->bytes.data + block->bytes.size == span.data &&
        block->bytes.size < least_bytes_ && !span_ends_.count(span.data)) {
      block->bytes.size += span.size;
      return *block;
    }
    by_start_[is_written][span.data] = all.size();
    return all.emplace_back(Block{span, is_written, use});
  }

  void note(Block& block, Span span, size_t use) {
    block.last_use = use;
    accesses.push_back({static_cast<size_t>(&block - all.data()),
                        static_cast<size_t>(span.data - block.bytes.data)});
  }

  const size_t least_bytes_;
  const size_t recent_uses_;
  std::set<const std::byte*> span_ends_;
  std::map<std::byte*, size_t> by_start_[2];
  std::map<int, std::queue<size_t>> unsent_;  // Blocks, by peer.
};

// The blocks that go one way. The two ways share no slot, so neither waits for the other.
struct Direction {
  Direction(std::vector<Block>& all, bool is_written) {
    for (Block& block : all) {
      if (block.is_written != is_written) continue;
      blocks.push_back(&block);
      slot_bytes =
          std::max(slot_bytes, divide_up(block.bytes.size, kSlotAlignment) * kSlotAlignment);
    }
    assign_slots(0);
  }

  // Makes at least so many slots, and more if the blocks need them. A block gets the one that has
  // been free the longest, so that its download runs as far ahead as it can.
  void assign_slots(size_t wanted) {
    const auto is_free_later = [](const Block* one, const Block* other) {
      return one->free_after() > other->free_after();
    };
    std::priority_queue<Block*, std::vector<Block*>, decltype(is_free_later)> held(is_free_later);
    for (Block* block : blocks) {
      const bool reuses =
          !held.empty() && held.size() >= wanted && held.top()->free_after() <= block->first_use;
      block->predecessor = reuses ? held.top() : nullptr;
      block->slot = reuses ? held.top()->slot : held.size();
      if (reuses) held.pop();
      held.push(block);
    }
    slots = held.size();
  }

  size_t bytes() const { return slots * slot_bytes; }

  std::vector<Block*> blocks;
  size_t slot_bytes = 0;
  size_t slots = 0;
};

// Counts the messages that a step takes from each peer.
void count_messages(const algorithms::Step& step, std::vector<size_t>& counts) {
  using Step = algorithms::Step;
  for (const Step::Kind kind : {Step::kReceive, Step::kFold, Step::kTrade, Step::kAppend})
    counts[step.peer] += step.kind == kind;
  if (step.kind != Step::kReduce && step.kind != Step::kAgree) return;
  for (size_t& count : counts) ++count;
}

void follow_steps(const Call& call, const Schedule& schedule, int rank, size_t most_unsent,
                  Blocks& blocks, CopyPlan& plan) {
  using Step = algorithms::Step;
  algorithms::Steps steps;
  std::vector<size_t> taken(schedule.machine_map->size());
  for (size_t round = 0, has_more = true; has_more; ++round, steps.clear()) {
    has_more = schedule.describe(call, rank, round, steps);
    for (Step& step : steps) {
      if (step.kind == Step::kCopy) {
        if (step.input == step.output) continue;
        if (!plan.own_input.size) {
          plan.own_input.data = step.input.data;
          plan.own_output.data = step.output.data;
        }
        plan.own_output.size = plan.own_input.size += step.input.size;
        continue;
      }
      const size_t earlier = blocks.accesses.size();
      for (const Span* span : spans_of(step)) {
        if (!span->size) continue;
        if (span != &step.output) {
          blocks.read(*span, plan.uses);
        } else if (blocks.write(*span, plan.uses) && step.kind == Step::kReceive) {
          plan.arrivals[{step.peer, taken[step.peer]}] = {earlier, span->size, 0};
        }
      }
      if (plan.sends_in_place && (step.kind == Step::kSend || step.kind == Step::kLend))
        blocks.send_in_place(step.peer, plan.uses, most_unsent);
      count_messages(step, taken);
      plan.uses += blocks.accesses.size() > earlier;
    }
  }
  blocks.hold_the_unsent();
}

void list_copies(const Blocks& blocks, Direction& down, Direction& up, CopyPlan& plan) {
  plan.upload_bytes = up.bytes();
  plan.window_bytes = up.bytes() + down.bytes();
  for (Block* block : down.blocks) {
    block->copy = plan.downloads.size();
    const size_t earliest = plan.downloads.empty() ? 0 : plan.downloads.back().after;
    plan.downloads.push_back({block->bytes, up.bytes() + block->slot * down.slot_bytes,
                              block->predecessor ? block->predecessor->free_after() : earliest});
  }
  std::sort(up.blocks.begin(), up.blocks.end(), [](const Block* one, const Block* other) {
    return one->last_write < other->last_write;
  });
  for (Block* block : up.blocks) {
    block->copy = plan.uploads.size();
    plan.uploads.push_back({block->bytes, block->slot * up.slot_bytes, block->last_write + 1});
  }
  for (auto& [message, arrival] : plan.arrivals) {
    const Block* before = blocks.all[blocks.accesses[arrival.access].block].predecessor;
    arrival.after = before ? before->free_after() : 0;
  }
  for (const auto [index, offset] : blocks.accesses) {
    const Block& block = blocks.all[index];
    if (block.is_written) {
      const size_t uploads = block.predecessor ? block.predecessor->copy + 1 : 0;
      plan.accesses.push_back({plan.uploads[block.copy].offset + offset, 0, uploads});
    } else {
      plan.accesses.push_back({plan.downloads[block.copy].offset + offset, block.copy + 1, 0});
    }
  }
}

}  // namespace

CopyPlan plan_copies(const Call& call, const Schedule& schedule, int rank, size_t window_bytes,
                     size_t most_unsent) {
  // The more peers there are, the more blocks are in use at once, and the shorter they must be.
  for (size_t least_bytes = window_bytes / kBlocksInWindow;; least_bytes /= 2) {
    CopyPlan plan;
    plan.sends_in_place = most_unsent > 0;
    Blocks blocks(call, schedule.machine_map->size(), least_bytes);
    follow_steps(call, schedule, rank, most_unsent, blocks, plan);
    Direction down(blocks.all, false), up(blocks.all, true);
    const size_t needed = down.bytes() + up.bytes();
    // A quarter of the window is for the copies that are under way.
    if (needed > window_bytes / 4 * 3 && least_bytes > schedule.piece_bytes) continue;
    if (needed > window_bytes && plan.sends_in_place)
      return plan_copies(call, schedule, rank, window_bytes);

    const size_t spare = window_bytes - std::min(needed, window_bytes);
    const size_t more = spare / std::max<size_t>(1, down.slot_bytes + up.slot_bytes);
    down.assign_slots(down.slots + more);
    up.assign_slots(up.slots + more);
    list_copies(blocks, down, up, plan);
    return plan;
  }
}

}  // namespace pytorch_mpi
