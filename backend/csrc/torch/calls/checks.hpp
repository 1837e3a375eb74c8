// Argument checks, made before anything is sent.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "torch/calls/tensor_call.hpp"
#include "torch/compat.hpp"

namespace pytorch_mpi {

// The interface still has the lists that once held one entry for each GPU of a process.
template <typename T>
const T& only(const std::vector<T>& entries) {
  TORCH_CHECK_VALUE(entries.size() == 1,
                    "The mpi backend takes one tensor for each process, but got ", entries.size(),
                    ". Start one process for each device.");
  return entries.front();
}

// Throws ValueErrors that start with the operation's name.
struct Checks {
  Checks(const c10d::Backend& group, CallType kind, std::optional<int64_t> its_root = std::nullopt)
      : kind(kind),
        own_rank(group.getRank()),
        ranks(group.getSize()),
        root(its_root.value_or(Signature::kNoRoot)) {
    if (its_root) rank("root", *its_root);
  }

  bool is_root() const { return own_rank == root; }

  template <typename... Parts>
  void require(bool condition, const Parts&... message) const {
    TORCH_CHECK_VALUE(condition, kind.name(), ": ", message...);
  }

  // Checks that all are dense and on one device, and that the outputs can be written.
  TensorCall call(Tensors inputs, Tensors outputs, bool writes_outputs = true) const {
    require(!inputs.empty() || !outputs.empty(), "the list of tensors is empty.");
    const c10::Device device = (inputs.empty() ? outputs : inputs).front().device();
    for (const Tensors* list : {&inputs, &outputs}) {
      for (const at::Tensor& tensor : *list) {
        require(
            tensor.layout() == at::kStrided && !tensor.is_nested(),
            "it needs dense tensors. Only all_reduce takes a sparse one, in COO layout; convert "
            "others with to_dense().");
        require(tensor.device() == device, "all tensors must be on one device, but got ", device,
                " and ", tensor.device(), ".");
        // FSDP frees a tensor's memory this way, and keeps its shape.
        require(tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().nbytes() > 0),
                "a tensor has no memory; its storage was resized to 0.");
        require(
            list == &inputs || !writes_outputs || tensor.is_contiguous() ||
                at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
            "it cannot write to an expanded tensor, whose elements share memory. Pass a clone().");
      }
    }
    return {kind, device, std::move(inputs), std::move(outputs), writes_outputs, root};
  }

  void rank(const char* role, int64_t rank) const {
    require(0 <= rank && rank < ranks, "invalid ", role, " rank ", rank,
            "; the group's ranks are 0 to ", ranks - 1, ".");
  }

  void one_for_each_rank(const char* list, size_t length) const {
    require(length == static_cast<size_t>(ranks), list, " must have one entry for each of the ",
            ranks, " ranks, but has ", length, ".");
  }

  void same_type(at::TensorList tensors, const at::Tensor& model) const {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.dtype() == model.dtype()) continue;
      require(false, "all tensors must have one type, but got ", type_name(model), " and ",
              type_name(tensor), ".");
    }
  }

  // Checks that `whole` has the type of `part` and `parts` times its elements.
  void holds(const char* whole_role, const at::Tensor& whole, int parts, const char* part_role,
             const at::Tensor& part) const {
    same_type(whole, part);
    require(whole.numel() == parts * part.numel(), whole_role, " has ", whole.numel(),
            " elements but needs ", parts * part.numel(), ", since ", part_role, " has ",
            part.numel(), ".");
  }

  // Checks a list whose entry for this rank goes to or comes from `own`.
  void list(const Tensors& for_each_rank, const at::Tensor& own) const {
    one_for_each_rank("the list", for_each_rank.size());
    same_type(for_each_rank, own);
    holds("this rank's entry in the list", for_each_rank[own_rank], 1, "its tensor", own);
  }

  Tensors list_of_root(const std::vector<Tensors>& lists, const at::Tensor& own) const {
    Tensors found = lists.empty() ? Tensors{} : only(lists);
    is_root() ? list(found, own) : require(found.empty(), "only the root may pass a list.");
    return found;
  }

  void paired(const Tensors& outputs, const Tensors& inputs) const {
    require(outputs.size() == inputs.size(), "there must be one output for each input, but got ",
            outputs.size(), " for ", inputs.size(), ".");
  }

  const CallType kind;
  const int own_rank, ranks, root;
};

}  // namespace pytorch_mpi
