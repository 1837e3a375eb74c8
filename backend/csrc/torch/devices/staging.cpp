#include "torch/devices/staging.hpp"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

namespace pytorch_mpi {
namespace {

Span span_of(const at::Tensor& plain) {
  return {static_cast<std::byte*>(const_cast<void*>(plain.const_data_ptr())), plain.nbytes()};
}

// PyTorch cannot copy strided tensors of every type, but it can copy integers of the same width.
at::Tensor as_copyable(const at::Tensor& tensor) {
  const bool exotic = c10::isBitsType(tensor.scalar_type()) || tensor.element_size() == 1;
  if (!exotic || tensor.is_quantized() || tensor.is_neg()) return tensor;
  return tensor.view(tensor.element_size() == 1 ? at::kByte : at::kShort);
}

void copy_elements(const at::Tensor& to, const at::Tensor& from) {
  const bool negated = to.is_neg() || from.is_neg();
  (negated ? to : as_copyable(to)).copy_(negated ? from : as_copyable(from));
}

}  // namespace

void Staging::compute(const std::function<void()>& action) {
  // As with other backends, parameters and inference tensors can be written in place.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (device_) {
    device_->with_device(action);
  } else {
    action();
  }
}

at::Tensor Staging::stand_in_for(const at::Tensor& tensor, bool with_values) {
  at::Tensor stand_in;
  compute([&] {
    stand_in = at::empty_like(tensor, at::MemoryFormat::Contiguous);
    if (with_values) copy_elements(stand_in, tensor);
  });
  return stand_in;
}

Span Staging::read(const at::Tensor& tensor) {
  if (is_plain(tensor)) return span_of(tensor);
  return span_of(held_.emplace_back(stand_in_for(tensor, true)));
}

Span Staging::writable(const at::Tensor& tensor, bool with_values) {
  if (is_plain(tensor)) return writable_span_of(tensor);
  outputs_and_stand_ins_.emplace_back(tensor, stand_in_for(tensor, with_values));
  return span_of(outputs_and_stand_ins_.back().second);
}

Span Staging::write(const at::Tensor& tensor) {
  return writable(tensor, false);
}
Span Staging::update(const at::Tensor& tensor) {
  return writable(tensor, true);
}

Spans Staging::read(const Tensors& tensors) {
  Spans spans;
  for (const at::Tensor& tensor : tensors) spans.push_back(read(tensor));
  return spans;
}

Spans Staging::write(const Tensors& tensors) {
  Spans spans;
  for (const at::Tensor& tensor : tensors) spans.push_back(write(tensor));
  return spans;
}

Span Staging::snapshot(Span span) {
  compute([&] {
    const at::Tensor bytes =
        device_ ? device_->view(span)
                : at::from_blob(span.data, {static_cast<int64_t>(span.size)}, at::kByte);
    held_.push_back(bytes.clone());
  });
  return span_of(held_.back());
}

void Staging::separate(Spans& inputs, const Spans& outputs, int own_rank) {
  const Span own_input = inputs[own_rank];
  Span original, copy;
  for (Span& input : inputs) {
    const auto clashes = [&](const Span& output) {
      const bool in_place = &output == &outputs[own_rank] && input == output && input == own_input;
      return input.overlaps(output) && !in_place;
    };
    if (std::none_of(outputs.begin(), outputs.end(), clashes)) continue;
    if (!(input == original)) {
      original = input;
      copy = snapshot(input);
    }
    input = copy;
  }
}

void Staging::finish() {
  if (!outputs_and_stand_ins_.empty()) {
    compute([&] {
      for (const auto& [output, stand_in] : outputs_and_stand_ins_) copy_elements(output, stand_in);
    });
  }
  outputs_and_stand_ins_.clear();
  held_.clear();
}

}  // namespace pytorch_mpi
