// Runs torch's own ops on cuda tensors with their CPU kernels, under CUDA's rules for devices and
// syncs.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "device/device.h"

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

namespace gpusim {
namespace {

// A replay runs from anywhere, and must see no autograd, autocast or dispatch mode of its caller's.
struct BelowEveryMode {
  c10::InferenceMode inference;
  c10::impl::ExcludeDispatchKeyGuard excluded{c10::autocast_dispatch_keyset | c10::python_ks};
};

// `value`, with each tensor in it replaced.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor())
    return value.toTensor().defined() ? replace(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values)
    map_tensors(value, [&](const Tensor& each) { return tensors.emplace_back(each); });
  return tensors;
}

Tensor empty_on(c10::Device device, const Tensor& like) {
  return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
}

// The arguments for the op's CPU kernel, or for its meta kernel.
Stack moved_to(c10::DeviceType type, const Stack& arguments) {
  auto move = [&](const Tensor& tensor) {
    return type == c10::kMeta && tensor.is_cuda() ? empty_on(type, tensor) : host_view(tensor);
  };
  Stack moved;
  for (const IValue& argument : arguments) {
    if (argument.isDevice())
      moved.emplace_back(c10::Device(type));
    else if (argument.isGenerator())
      moved.emplace_back(host_generator(argument.toGenerator()));
    else
      moved.push_back(map_tensors(argument, move));
  }
  return moved;
}

Stack call(const OperatorHandle& op, Stack arguments) {
  op.callBoxed(&arguments);
  return arguments;
}

bool is_one_of(const OperatorHandle& op, const std::set<std::string>& names) {
  return names.contains(op.schema().name().substr(std::strlen("aten::")));
}

bool is_indexing(const OperatorHandle& op) { return is_one_of(op, {"index", "_index_put_impl_"}); }

c10::Device common_device(const OperatorHandle& op, const Stack& arguments) {
  std::vector<Tensor> tensors = tensors_in(arguments);
  auto first = std::ranges::find_if(tensors, &Tensor::is_cuda);
  if (first == tensors.end()) return std::ranges::find_if(arguments, &IValue::isDevice)->toDevice();
  if (is_indexing(op)) {
    TORCH_CHECK(
        tensors[0].is_cuda(),
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
    std::erase_if(tensors,
                  [](const Tensor& each) { return each.is_cpu() && !each.is_floating_point(); });
    first = tensors.begin();
  }
  for (const Tensor& tensor : tensors)
    TORCH_CHECK(tensor.device() == first->device() || (tensor.is_cpu() && !tensor.dim()),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                first->device(), " and ", tensor.device(), ", in ", op.schema().name());
  return first->device();
}

// Whether CUDA's version reads a value back, or copies one from pageable memory.
bool synchronizes(const OperatorHandle& op, const Stack& arguments) {
  if (is_indexing(op))
    return std::ranges::any_of(tensors_in(arguments[1]), [](const Tensor& index) {
      return index.is_cpu() || index.scalar_type() == at::kBool;
    });
  if (is_one_of(op, {"repeat_interleave"})) return arguments.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

void check_cuda_has_kernel(const OperatorHandle& op, const Stack& arguments) {
  if (!is_one_of(op, {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"})) return;
  at::ScalarType dtype = arguments[0].toTensor().scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isIntegralType(dtype, true),
                              "\"addmm_cuda\" not implemented for '", dtype, "'");
}

// CUDA divides by a number by multiplying with its reciprocal, which can round differently.
bool run_as_multiplication(const OperatorHandle& op, Stack* stack) {
  if (op.operator_name() != c10::OperatorName("aten::div", "out")) return false;
  IValue& divisor = torch::jit::peek(*stack, 1, 3);
  Tensor out = stack->back().toTensor();
  if (!divisor.toTensor().is_cpu() || !out.is_floating_point()) return false;
  divisor = divisor.toTensor().to(c10::promoteTypes(out.scalar_type(), at::kFloat)).reciprocal();
  divisor.toTensor().unsafeGetTensorImpl()->set_wrapped_number(true);
  c10::Dispatcher::singleton().findSchemaOrThrow("aten::mul", "out").callBoxed(stack);
  return true;
}

std::vector<Tensor> written_tensors(const OperatorHandle& op, const Stack& arguments) {
  Stack written;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
    if (alias && alias->isWrite()) written.push_back(arguments[index]);
  }
  return tensors_in(written);
}

// Gives each out= tensor the shape that the kernel gave its stand-in.
void resize_outputs(const OperatorHandle& op, const Stack& arguments, const Stack& stand_ins) {
  std::vector<Tensor> outputs = written_tensors(op, arguments),
                      results = written_tensors(op, stand_ins);
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor &output = outputs[index], &result = results[index];
    if (output.sizes() == result.sizes()) continue;
    Tensor values = result.clone();  // it may lie in the memory that the resize frees
    output.resize_(result.sizes());
    if (!values.is_meta()) host_view(output).copy_(values);
  }
}

// The op's results: arguments where the schema says so, and otherwise fresh tensors.
Stack device_results(const OperatorHandle& op, const Stack& arguments, Stack results,
                     c10::Device device) {
  const auto& parameters = op.schema().arguments();
  results.resize(op.schema().returns().size());
  for (size_t index = 0; index < results.size(); ++index) {
    const c10::AliasInfo* alias = op.schema().returns()[index].alias_info();
    if (!alias) {
      results[index] =
          map_tensors(results[index], [&](const Tensor& each) { return empty_on(device, each); });
      continue;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(alias->isWrite(), "gpusim does not implement the view ",
                                op.schema().name());
    auto same = std::ranges::find_if(
        parameters, [&](auto& each) { return each.alias_info() && *each.alias_info() == *alias; });
    results[index] = arguments[same - parameters.begin()];
  }
  return results;
}

void copy_results(const Stack& to, const Stack& from) {
  std::vector<Tensor> targets = tensors_in(to), sources = tensors_in(from);
  for (size_t index = 0; index < targets.size(); ++index)
    if (targets[index].data_ptr() != sources[index].data_ptr())
      host_view(targets[index]).copy_(sources[index]);
}

Stack run(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  Stack on_host = moved_to(c10::kCPU, arguments), host_results;
  submit(current_stream(), [&] { host_results = call(op, on_host); });
  resize_outputs(op, arguments, on_host);
  Stack results = device_results(op, arguments, host_results, device);
  copy_results(results, host_results);
  return results;
}

// A capture computes nothing, so the results' shapes come from the meta kernel.
Stack capture(const OperatorHandle& op, const Stack& arguments, c10::Device device) {
  Stack shapes;
  std::vector<Tensor> written = written_tensors(op, arguments);
  if (written.empty() || !std::ranges::all_of(written, &Tensor::numel)) {
    Stack on_meta = moved_to(c10::kMeta, arguments);
    shapes = call(op, on_meta);
    resize_outputs(op, arguments, on_meta);
  }
  Stack results = device_results(op, arguments, shapes, device);
  submit(current_stream(),
         [op, from = moved_to(c10::kCPU, arguments), to = moved_to(c10::kCPU, results)] {
           BelowEveryMode guard;
           copy_results(to, call(op, from));
         });
  return results;
}

void fallback(const OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (run_as_multiplication(op, stack)) return;
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::DeviceGuard guard(common_device(op, arguments));
  check_cuda_has_kernel(op, arguments);
  if (synchronizes(op, arguments)) synchronize_for(op.schema().name());
  Stack results =
      (is_capturing(current_stream()) ? capture : run)(op, arguments, guard.current_device());
  stack->insert(stack->end(), results.begin(), results.end());
}

Tensor& copy(Tensor& target, const Tensor& source, bool is_non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.is_meta()) return target;
  c10::DeviceGuard guard(target.is_cuda() ? target.device() : source.device());
  if (target.is_cuda() != source.is_cuda() && target.numel()) {
    const Tensor& on_host = target.is_cuda() ? source : target;
    if (!is_non_blocking)
      synchronize_for("a blocking copy between host and device");
    else if (!on_host.is_pinned())
      synchronize(current_stream(), "a copy of pageable memory");
  }
  submit(current_stream(), [to = host_view(target), from = host_view(source)] {
    BelowEveryMode guard;
    to.copy_(from);
  });
  return target;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}
TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("copy_", copy); }

}  // namespace gpusim
