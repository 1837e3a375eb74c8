// PyTorch's CUDA operators, computed by its CPU operators on the stand-in's streams.
//
// An operator is *rehearsed* on zeros, which checks its arguments and gives its results' shapes.
// Then it is queued like a kernel: with the addresses of its operands, and no claim on their
// memory. So a missing wait, or memory that is reused too soon, gives wrong numbers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "../gpus.hpp"

namespace stand_in {
namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;

// The CPU's operators are to see none of the caller's autograd, autocast or modes.
struct Plainly {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  c10::AutoGradMode without_gradients{false};
};

template <typename Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values)
    map_tensors(value, [&](const Tensor& tensor) { return IValue(found.emplace_back(tensor)); });
  return found;
}

template <typename Change>
Stack for_cpu(Stack stack, Change change) {
  for (IValue& value : stack)
    value = value.isDevice() ? c10::Device(c10::kCPU) : map_tensors(value, change);
  return stack;
}

IValue zeros_for(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Tensor zeros = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  std::fill_n(static_cast<char*>(zeros.data_ptr()), zeros.storage().nbytes(), 0);
  return zeros;
}

Tensor at_its_address(const Tensor& tensor) {
  Tensor alias = at::from_blob(gpus().memory.opened(tensor.const_data_ptr()), tensor.sizes(),
                               tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// What is on the host goes into a kernel's launch by value.
IValue as_launched(const Tensor& tensor) {
  return tensor.is_cuda() ? at_its_address(tensor) : tensor.clone();
}

void check(cudaError_t error) {
  TORCH_CHECK(!error, "CUDA error: ", cudaGetErrorString(error));
}

// No kernel may run while the libraries of PyTorch are unloaded.
std::mutex& running = *new std::mutex;
bool has_exited = false;

void launch(const void* kernel, c10::Device device, std::function<void()> body) {
  const auto effect = [body = std::move(body)] {
    const std::lock_guard lock(running);
    const Plainly plainly;
    try {
      if (!has_exited) body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "A kernel of the stand-in has failed: %s\n", error.what());
      gpus().fault(cudaErrorAssert);
    }
  };
  check(gpus().launch(kernel, c10::cuda::getCurrentCUDAStream(device.index()).stream(), {effect}));
}

c10::Device device_of(const OperatorHandle& op, const Stack& stack) {
  std::optional<c10::Device> found;
  bool has_host_operand = false;
  for (const IValue& value : stack) {
    if (value.isDevice()) found = value.toDevice();
    has_host_operand |= value.isTensor() && value.toTensor().defined() &&
                        value.toTensor().is_cpu() && value.toTensor().dim() > 0;
  }
  for (const Tensor& tensor : tensors_in(stack)) {
    if (tensor.is_cuda()) found = tensor.device();
  }
  TORCH_CHECK(!has_host_operand || op.schema().name().starts_with("aten::_foreach"),
              "Expected all tensors to be on the same device, in ", op.schema().name());
  return found && found->has_index() ? *found
                                     : c10::Device(c10::kCUDA, c10::cuda::current_device());
}

// CUDA's kernels for these make the host wait too, since it must learn a size or a value.
bool depends_on_values(const OperatorHandle& op, const Stack& stack) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  const std::vector<Tensor> indices = tensors_in(stack[1]);
  return std::any_of(indices.begin(), indices.end(),
                     [](const Tensor& each) { return each.element_size() == 1; });
}

// Like CUDA's, a kernel's random numbers depend on the seed and the offset at its launch.
std::optional<size_t> generator_among(const OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator");
}
uint64_t next_seed(const IValue& given, c10::Device device) {
  at::Generator generator = given.isNone()
                                ? at::cuda::detail::getDefaultCUDAGenerator(device.index())
                                : given.toGenerator();
  const std::lock_guard lock(generator.mutex());
  generator.set_offset(generator.get_offset() + 4);
  return generator.current_seed() * 1'000'003 + generator.get_offset();
}

void compute(const OperatorHandle& op, Stack* whole_stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*whole_stack, schema.arguments().size());
  const Plainly plainly;
  const c10::Device device = device_of(op, arguments);
  const c10::cuda::CUDAGuard on_device(device);
  const std::optional<size_t> generator = generator_among(op);
  const uint64_t seed = generator ? next_seed(arguments[*generator], device) : 0;
  const auto run = [op, generator, seed](Stack stack) {
    if (generator) stack[*generator] = at::detail::createCPUGenerator(seed);
    op.callBoxed(stack);
    return stack;
  };

  Stack rehearsed, results;
  const auto rehearse = [&](auto operand_for) {
    results = run(rehearsed = for_cpu(arguments, operand_for));
  };
  bool needs_values = depends_on_values(op, arguments);
  try {
    if (!needs_values) rehearse(zeros_for);
  } catch (const c10::Error&) {
    needs_values = true;  // Zeros do not suit every operator. A real mistake is raised again.
  }
  if (needs_values) {
    c10::cuda::getCurrentCUDAStream().synchronize();
    rehearse([](const Tensor& each) -> IValue { return as_launched(each).toTensor().clone(); });
  }

  // A result is one of the operands, which `out=` may have resized, or else it is new.
  const std::vector<Tensor> real = tensors_in(arguments), imitated = tensors_in(rehearsed);
  for (size_t i = 0; i < real.size(); ++i) {
    if (real[i].sizes() != imitated[i].sizes()) real[i].resize_(imitated[i].sizes());
  }
  std::vector<Tensor> targets;
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_operand = schema.returns()[i].alias_info();
    whole_stack->push_back(map_tensors(results[i], [&](const Tensor& result) -> IValue {
      for (size_t j = 0; is_operand && j < real.size(); ++j) {
        if (imitated[j].is_same(result)) return targets.emplace_back(), real[j];
      }
      Tensor made =
          at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
      targets.push_back(at_its_address(made));
      return made;
    }));
  }

  launch(&schema, device, [run, targets, operands = for_cpu(arguments, as_launched)] {
    const std::vector<Tensor> computed = tensors_in(run(operands));
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i].defined()) targets[i].copy_(computed.at(i));
    }
  });
}

// The cases are those of PyTorch's own: one memcpy, a kernel, or a temporary tensor for each.
Tensor& copy(Tensor& to, const Tensor& given, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Tensor from = given.expand(to.sizes());
  const c10::cuda::CUDAGuard on_device((to.is_cuda() ? to : from).device());
  const bool are_alike =
      to.dtype() == from.dtype() && to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  const bool are_dense = (to.is_contiguous() && from.is_contiguous()) ||
                         (to.is_non_overlapping_and_dense() && to.strides() == from.strides());
  if (are_alike && are_dense) return at::native::copy_(to, from, non_blocking);
  if (to.is_cuda() && from.is_cuda()) {
    launch(reinterpret_cast<void*>(copy), to.device(),
           [to = at_its_address(to), from = at_its_address(from)] { to.copy_(from); });
    return to;
  }
  const Tensor near = from.new_empty(to.sizes(), to.scalar_type()).copy_(from);
  return to.copy_(to.new_empty(to.sizes()).copy_(near, non_blocking && to.is_cuda()));
}

// These only make or describe tensors, or copy one element, and need no kernel.
bool needs_no_kernel(const c10::FunctionSchema& schema) {
  for (const char* name :
       {"empty", "set_", "resize_", "_resize_output", "record_stream", "is_pinned", "is_set_to",
        "_pin_memory", "_local_scalar_dense", "_efficientzero"}) {
    if (schema.name().starts_with(std::string("aten::") + name)) return true;
  }
  return std::any_of(schema.returns().begin(), schema.returns().end(), [](const auto& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

struct WithoutWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// The operators that are `left_out` get kernels from Python.
extern "C" void stand_in_replace_kernels(const char* left_out) {
  WithoutWarnings handler;  // Of replacing kernels.
  const c10::WarningUtils::WarningHandlerGuard quietly(&handler);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("copy_", copy);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::CUDA)) {
    const std::optional<OperatorHandle> op = dispatcher.findSchema(name);
    const std::string text = c10::toString(name);
    if (!op || !text.starts_with("aten::") || text == "aten::copy_" ||
        needs_no_kernel(op->schema()))
      continue;
    if (!std::strstr(left_out, (" " + text + " ").c_str()))
      library.impl(text.c_str(), torch::CppFunction::makeFromBoxedFunction<compute>());
  }
  std::atexit([] {
    const std::lock_guard lock(running);
    has_exited = true;
  });
}

}  // namespace stand_in
