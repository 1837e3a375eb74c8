#include "core/executor/copies.hpp"

#include <utility>

namespace pytorch_mpi {

bool Copies::bring(algorithms::Step& step) {
  if (step.kind == algorithms::Step::kCopy) {
    step.input = step.output = {};
    return true;
  }
  algorithms::Step brought = step;
  size_t next = next_access_;
  for (Span* span : spans_of(brought)) {
    if (!span->size) continue;
    const CopyPlan::WindowAccess& access = plan_.accesses[next++];
    if (!have_finished(access.downloads, access.uploads)) return false;
    span->data = window_ + access.offset;
  }
  step = brought;
  is_use_ = std::exchange(next_access_, next) != next;
  return true;
}

void Copies::step_is_taken() {
  if (std::exchange(is_use_, false)) allow(++uses_);
}

std::optional<Piece> Copies::room_for(int peer, size_t message, size_t bytes) {
  const auto found = plan_.arrivals.find({peer, message});
  if (found == plan_.arrivals.end() || found->second.bytes != bytes) return std::nullopt;
  const CopyPlan::WindowAccess& access = plan_.accesses[found->second.access];
  if (uses_ < found->second.after || !have_finished(0, access.uploads)) return std::nullopt;
  return Piece{{window_ + access.offset, bytes}, window_owner_};
}

std::optional<Piece> Copies::to_send(Span span) const {
  if (!plan_.sends_in_place || !span.overlaps({window_, plan_.window_bytes})) return std::nullopt;
  return Piece{span, window_owner_};
}

HostDrivenCopies::HostDrivenCopies(CopyPlan plan, std::shared_ptr<std::byte> window,
                                   DeviceMemory& device)
    : Copies(std::move(plan), std::move(window)), device_(device) {
  allow(0);
  if (plan_.own_input.size) own_copy_ = device.start_copy(plan_.own_output, plan_.own_input);
}

bool HostDrivenCopies::are_idle() {
  return have_finished(downloads_.count, uploads_.count) && (!own_copy_ || own_copy_());
}

void HostDrivenCopies::allow(size_t uses) {
  const auto start_due = [&](const auto& copies, Started& started, auto start) {
    for (; started.count < copies.size() && copies[started.count].after <= uses; ++started.count) {
      const CopyPlan::Copy& copy = copies[started.count];
      started.unfinished.push_back(start(copy.on_device, window_ + copy.offset));
    }
  };
  start_due(plan_.uploads, uploads_,
            [&](Span to, std::byte* host) { return device_.start_upload(to, host); });
  start_due(plan_.downloads, downloads_,
            [&](Span from, std::byte* host) { return device_.start_download(host, from); });
}

bool HostDrivenCopies::have_finished(size_t downloads, size_t uploads) {
  return downloads_.have_finished(downloads) && uploads_.have_finished(uploads);
}

bool HostDrivenCopies::Started::have_finished(size_t wanted) {
  for (; count - unfinished.size() < wanted; unfinished.pop_front()) {
    if (!unfinished.front()()) return false;
  }
  return true;
}

}  // namespace pytorch_mpi
