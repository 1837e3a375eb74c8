// Lets collectives write to conjugated and negated views, such as `z.conj().imag`.
//
// PyTorch's dispatcher hands a backend a copy of such a view, and the result is silently lost.
// After install(), our groups get the view itself. Other backends get the copy, as before.
#pragma once

#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/process_group.hpp"

namespace pytorch_mpi::lazy_views {

constexpr char kGroupArgument[] = "process_group";

inline bool is_ours(c10d::ProcessGroup& group) {
  const std::vector<c10::Device> devices = group.getDeviceTypes();
  return !devices.empty() && std::all_of(devices.begin(), devices.end(), [&](c10::Device device) {
    return dynamic_cast<ProcessGroup*>(group.getBackend(device.type()).get());
  });
}

inline void resolve(c10::IValue& argument) {
  if (argument.isTensor()) {
    argument = argument.toTensor().resolve_conj().resolve_neg();
  } else if (argument.isTensorList()) {
    Tensors tensors = argument.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = tensor.resolve_conj().resolve_neg();
    argument = tensors;
  }
}

inline void dispatch_lazy_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) {
  const auto arguments = stack->end() - op.schema().arguments().size();
  const c10::IValue& group = arguments[*op.schema().argumentIndexWithName(kGroupArgument)];
  if (!is_ours(*group.toCustomClass<c10d::ProcessGroup>())) {
    std::for_each(arguments, stack->end(), resolve);
  }
  op.redispatchBoxed(keys.remove(c10::DispatchKey::Conjugate).remove(c10::DispatchKey::Negative),
                     stack);
}

inline void install() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    // Never destroyed, which would take the kernels away again.
    auto& library = *new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (name.getNamespace() != "c10d") continue;
      const auto op = dispatcher.findSchema(name);
      // Where a schema says what it writes, PyTorch copies results back by itself.
      if (!op || op->schema().is_mutable() || op->hasKernelForDispatchKey(key)) continue;
      if (!op->schema().argumentIndexWithName(kGroupArgument)) continue;
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<dispatch_lazy_views>());
    }
  }
}

}  // namespace pytorch_mpi::lazy_views
