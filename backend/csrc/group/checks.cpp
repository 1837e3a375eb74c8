#include "group/checks.hpp"

#include <ATen/MemoryOverlap.h>

namespace pytorch_mpi {

c10::Device Checks::tensors(at::TensorList inputs, at::TensorList outputs) const {
  require(!inputs.empty() || !outputs.empty(), "the list of tensors is empty.");
  const c10::Device device = (inputs.empty() ? outputs : inputs).front().device();
  for (const at::TensorList list : {inputs, outputs}) {
    for (const at::Tensor& tensor : list) {
      require(tensor.layout() == at::kStrided && !tensor.is_nested(),
              "it needs dense tensors. Only all_reduce takes a sparse one, in COO layout; convert "
              "others with to_dense().");
      require(tensor.device() == device, "all tensors must be on one device, but got ", device,
              " and ", tensor.device(), ".");
      // FSDP frees a tensor's memory this way, and keeps its shape.
      require(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0),
              "a tensor has no memory; its storage was resized to 0.");
    }
  }
  for (const at::Tensor& output : outputs) {
    require(output.is_contiguous() || at::has_internal_overlap(output) != at::MemOverlap::Yes,
            "it cannot write to an expanded tensor, whose elements share memory. Pass a clone().");
  }
  return device;
}

void Checks::rank(const char* role, int64_t rank, Membership group) const {
  require(0 <= rank && rank < group.size, "invalid ", role, " rank ", rank,
          "; the group's ranks are 0 to ", group.size - 1, ".");
}

void Checks::one_for_each_rank(const char* list, size_t length, Membership group) const {
  require(length == static_cast<size_t>(group.size), list, " must have one entry for each of the ",
          group.size, " ranks, but has ", length, ".");
}

void Checks::same_type(at::TensorList tensors, const at::Tensor& model) const {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dtype() == model.dtype()) continue;
    require(false, "all tensors must have one type, but got ", type_name(model), " and ",
            type_name(tensor), ".");
  }
}

void Checks::holds(const char* whole_role, const at::Tensor& whole, int parts,
                   const char* part_role, const at::Tensor& part) const {
  if (whole.dtype() != part.dtype()) same_type({whole}, part);
  require(whole.numel() == parts * part.numel(), whole_role, " has ", whole.numel(),
          " elements but needs ", parts * part.numel(), ", since ", part_role, " has ",
          part.numel(), ".");
}

void Checks::list(Membership group, const Tensors& for_each_rank, const at::Tensor& own) const {
  one_for_each_rank("the list", for_each_rank.size(), group);
  same_type(for_each_rank, own);
  holds("this rank's entry in the list", for_each_rank[group.rank], 1, "its tensor", own);
}

void Checks::paired(const Tensors& outputs, const Tensors& inputs) const {
  require(outputs.size() == inputs.size(), "there must be one output for each input, but got ",
          outputs.size(), " for ", inputs.size(), ".");
}

void Checks::no_nan(const Tensors& inputs) const {
  for (const at::Tensor& input : inputs) {
    if (!input.is_floating_point()) continue;
    const at::Tensor values = input.is_sparse() ? input._values() : input;
    TORCH_CHECK(
        !values.isnan().any().item<bool>(), name_,
        ": this rank's input holds a NaN, and TORCH_NCCL_NAN_CHECK is set. Nothing was sent.");
  }
}

std::string type_name(const at::Tensor& tensor) {
  return name_type(static_cast<uint8_t>(tensor.scalar_type()));
}

std::string describe(const Tensors& tensors) {
  std::string text;
  for (const at::Tensor& tensor : tensors) {
    text += c10::str(text.empty() ? "" : ", ", type_name(tensor), tensor.sizes());
  }
  return text;
}

}  // namespace pytorch_mpi
