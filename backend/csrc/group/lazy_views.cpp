#include "group/lazy_views.hpp"

#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "group/process_group.hpp"

namespace pytorch_mpi {
namespace {

constexpr char kGroupArgument[] = "process_group";

bool is_ours(c10d::ProcessGroup& group) {
  const std::vector<c10::Device> devices = group.getDeviceTypes();
  return !devices.empty() && std::all_of(devices.begin(), devices.end(), [&](c10::Device device) {
    return dynamic_cast<ProcessGroup*>(group.getBackend(device.type()).get());
  });
}

void resolve(c10::IValue& argument) {
  if (argument.isTensor()) {
    argument = argument.toTensor().resolve_conj().resolve_neg();
  } else if (argument.isTensorList()) {
    Tensors tensors = argument.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = tensor.resolve_conj().resolve_neg();
    argument = tensors;
  }
}

void dispatch_lazy_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const auto arguments = stack->end() - op.schema().arguments().size();
  const c10::IValue& group = arguments[*op.schema().argumentIndexWithName(kGroupArgument)];
  if (!is_ours(*group.toCustomClass<c10d::ProcessGroup>())) {
    std::for_each(arguments, stack->end(), resolve);
  }
  op.redispatchBoxed(keys.remove(c10::DispatchKey::Conjugate).remove(c10::DispatchKey::Negative),
                     stack);
}

}  // namespace

void pass_lazy_views_through() {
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

}  // namespace pytorch_mpi
