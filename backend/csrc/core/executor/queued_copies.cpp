#include "core/executor/queued_copies.hpp"

namespace pytorch_mpi {

QueuedCopies::QueuedCopies(CopyPlan plan, std::shared_ptr<std::byte> window,
                           std::shared_ptr<Counters> counters)
    : Copies(std::move(plan), std::move(window)),
      counters_(std::move(counters)),
      start_(counters_->when_all_is_done) {
  Counters::Values& end = counters_->when_all_is_done;
  end.uses += plan_.uses + 1;  // The last is release().
  end.downloads += plan_.downloads.size();
  end.uploads += plan_.uploads.size();
}

// In the order in which the host lets them start. So they also finish if CUDA runs the two streams
// as one, which it may, since it cannot see that one waits for the other through the host.
void QueuedCopies::queue(DeviceMemory& device) const {
  constexpr auto main = DeviceMemory::kMain, uploads = DeviceMemory::kUploads;
  Counters::Pinned& counters = counters_->pinned;
  if (!plan_.uploads.empty()) device.put_behind(uploads, main);
  if (plan_.own_input.size) device.queue_copy(plan_.own_output, plan_.own_input);

  size_t down = 0, up = 0;
  while (down < plan_.downloads.size() || up < plan_.uploads.size()) {
    const bool is_upload =
        down == plan_.downloads.size() ||
        (up < plan_.uploads.size() && plan_.uploads[up].after <= plan_.downloads[down].after);
    if (is_upload) {
      const CopyPlan::Copy& copy = plan_.uploads[up];
      device.queue_wait(uploads, counters.uses, start_.uses + copy.after);
      device.queue_upload(copy.on_device, window_ + copy.offset);
      device.queue_write(uploads, counters.uploads, start_.uploads + ++up);
      continue;
    }
    const CopyPlan::Copy& copy = plan_.downloads[down];
    // The first waits until the call before this one has left the window.
    if (down == 0 || copy.after != plan_.downloads[down - 1].after)
      device.queue_wait(main, counters.uses, start_.uses + copy.after);
    device.queue_download(window_ + copy.offset, copy.on_device);
    device.queue_write(main, counters.downloads, start_.downloads + ++down);
  }
  if (!plan_.uploads.empty()) device.put_behind(main, uploads);
}

void QueuedCopies::release(bool has_failed) {
  if (has_failed) spoil({window_, plan_.upload_bytes});
  allow(plan_.uses + 1);
}

bool QueuedCopies::are_idle() {
  return have_finished(plan_.downloads.size(), plan_.uploads.size());
}

void QueuedCopies::allow(size_t uses) {
  counters_->pinned.uses.store(start_.uses + uses, std::memory_order_release);
}

bool QueuedCopies::have_finished(size_t downloads, size_t uploads) {
  return has_reached(counters_->pinned.downloads, start_.downloads + downloads) &&
         has_reached(counters_->pinned.uploads, start_.uploads + uploads);
}

}  // namespace pytorch_mpi
