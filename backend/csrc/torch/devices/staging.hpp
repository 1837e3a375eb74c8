// Turns the tensors of one operation into the contiguous spans that algorithms work on.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "torch/devices/device.hpp"

namespace pytorch_mpi {

using Tensors = std::vector<at::Tensor>;

// Whether its memory holds just its elements, in logical order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

inline Span writable_span_of(const at::Tensor& plain) {
  return {static_cast<std::byte*>(plain.mutable_data_ptr()), plain.nbytes()};
}

// A span holds a tensor's elements in logical order, so layouts may differ between ranks. It is the
// tensor's own memory where possible, and otherwise a copy on the same device.
class Staging {
 public:
  // Null for the host. All else may run on any thread, once is_ready().
  explicit Staging(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  bool is_ready() { return !device_ || device_->caller_has_caught_up(); }
  const std::shared_ptr<Device>& device() const { return device_; }
  // Call at the end, while the device may still be called. The tensors can be dropped later.
  void leave_device() { device_.reset(); }

  Span read(const at::Tensor& tensor);
  Span write(const at::Tensor& tensor);
  Span update(const at::Tensor& tensor);
  Spans read(const Tensors& tensors);
  Spans write(const Tensors& tensors);

  // Replaces inputs that overlap an output with copies. Only the input and output of `own_rank`
  // may stay, and only if they are the very same span.
  void separate(Spans& inputs, const Spans& outputs, int own_rank);

  // Runs tensor operations unseen by autograd, and inside the device's with_device().
  void compute(const std::function<void()>& action);

  // Keeps a temporary tensor until finish().
  void hold(at::Tensor tensor) { held_.push_back(std::move(tensor)); }

  // Copies results into the tensors that were staged, and frees all copies.
  void finish();

 private:
  at::Tensor stand_in_for(const at::Tensor& tensor, bool with_values);
  Span writable(const at::Tensor& tensor, bool with_values);
  Span snapshot(Span span);

  std::shared_ptr<Device> device_;
  Tensors held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_and_stand_ins_;
};

}  // namespace pytorch_mpi
