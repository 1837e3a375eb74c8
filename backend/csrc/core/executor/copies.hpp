// The copies of one plan, under way. Through them the executor works on host memory alone.
#pragma once

#include <deque>

#include "core/executor/copy_plan.hpp"

namespace pytorch_mpi {

class Copies {
 public:
  Copies(CopyPlan plan, std::shared_ptr<std::byte> window)
      : plan_(std::move(plan)), window_(window.get()), window_owner_(std::move(window)) {}
  virtual ~Copies() = default;

  // Replaces the spans of the next step with their copies in the window, if those are ready.
  bool bring(algorithms::Step& step);
  // Call when that step has been taken.
  void step_is_taken();
  // These two save the host a copy, where they can. A transport may keep their pieces after a
  // failure. The place in the window of that message of the call, if that is free already.
  std::optional<Piece> room_for(int peer, size_t message, size_t bytes);
  // A span that bring() has given, as a piece that stays as it is until it has been sent.
  std::optional<Piece> to_send(Span span) const;
  // Whether the device has finished with the call's spans, as far as the steps have come.
  virtual bool are_idle() = 0;

 protected:
  // Lets the copies start that wait for so many uses.
  virtual void allow(size_t uses) = 0;
  virtual bool have_finished(size_t downloads, size_t uploads) = 0;

  const CopyPlan plan_;
  std::byte* const window_;

 private:
  const std::shared_ptr<std::byte> window_owner_;
  size_t next_access_ = 0;
  size_t uses_ = 0;
  bool is_use_ = false;
};

// The executor's thread starts each copy when its time has come.
class HostDrivenCopies final : public Copies {
 public:
  HostDrivenCopies(CopyPlan plan, std::shared_ptr<std::byte> window, DeviceMemory& device);

  bool are_idle() override;

 private:
  struct Started {
    bool have_finished(size_t wanted);

    size_t count = 0;
    std::deque<IsDone> unfinished;
  };

  void allow(size_t uses) override;
  bool have_finished(size_t downloads, size_t uploads) override;

  DeviceMemory& device_;
  IsDone own_copy_;
  Started downloads_;
  Started uploads_;
};

}  // namespace pytorch_mpi
