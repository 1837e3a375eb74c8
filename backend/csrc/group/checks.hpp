// Argument checks, made before anything is sent.
#pragma once

#include "group/collective.hpp"

namespace pytorch_mpi {

// Throws ValueErrors that start with the operation's name.
class Checks {
 public:
  explicit Checks(OperationKind kind) : name_(kind.name()) {}

  template <typename... Parts>
  void require(bool condition, const Parts&... message) const {
    TORCH_CHECK_VALUE(condition, name_, ": ", message...);
  }

  // Checks that all are dense and on one device, and that outputs can be written. Returns the
  // device.
  c10::Device tensors(at::TensorList inputs, at::TensorList outputs) const;
  void rank(const char* role, int64_t rank, Membership group) const;
  void one_for_each_rank(const char* list, size_t length, Membership group) const;
  void same_type(at::TensorList tensors, const at::Tensor& model) const;
  // Checks that `whole` has the type of `part` and `parts` times its elements.
  void holds(const char* whole_role, const at::Tensor& whole, int parts, const char* part_role,
             const at::Tensor& part) const;
  // Checks a list whose entry for this rank goes to or comes from `own`.
  void list(Membership group, const Tensors& for_each_rank, const at::Tensor& own) const;
  void paired(const Tensors& outputs, const Tensors& inputs) const;
  // For TORCH_NCCL_NAN_CHECK. It waits for the tensors' device.
  void no_nan(const Tensors& inputs) const;

 private:
  const char* name_;
};

// "float32[2, 3], int64[4]".
std::string describe(const Tensors& tensors);
std::string type_name(const at::Tensor& tensor);

}  // namespace pytorch_mpi
