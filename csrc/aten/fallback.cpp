#include "aten/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "aten/backend.h"
#include "aten/generator.h"
#include "aten/origin.h"
#include "aten/overlap.h"
#include "aten/storage.h"
#include "aten/tape.h"
#include "base/hash.h"

namespace torus::aten {
namespace {

using torch::jit::Stack;

/// `value` with each tensor in it, alone or in a list, passed through `change`.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

bool takes_generator(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() ==
         c10::TypeKind::GeneratorType;
}

bool is_written(const c10::Argument& argument) {
  // The batch norms update their statistics without saying so.
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

template <class ToCpu, class MakeGenerator>
Stack cpu_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                    const ToCpu& to_cpu, const MakeGenerator& make_generator) {
  Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else if (takes_generator(schema.arguments()[i])) {
      stack.emplace_back(make_generator(arguments[i]));
    } else {
      stack.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        return on_device(tensor) ? to_cpu(tensor) : tensor;
      }));
    }
  }
  return stack;
}

void run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

/// On the CPU. Some kernels choose by the strides what they save for backward, so an input with
/// gaps must not become contiguous.
at::Tensor with_same_gaps(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.cpu();
  const int64_t span = view_of(tensor).span();
  return tensor.as_strided({span}, {1}).cpu().as_strided(tensor.sizes(), tensor.strides());
}

c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device(kDeviceType, current_device());
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
      return {kDeviceType, resolve_device(argument.toDevice().index())};
    }
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (on_device(tensor)) device = tensor.device();
      return tensor;
    });
  }
  return device;
}

void require_fallback_allowed(const std::string& op, engine::Site site) {
  TORCH_CHECK_NOT_IMPLEMENTED(switches().allow_fallback, op, " ", site.describe(),
                              " has no TPU lowering for these arguments, and TORUS_FALLBACK=error "
                              "forbids running it on the CPU.");
}

void count_and_warn(const std::string& op, engine::Site site, std::string_view complaint) {
  runtime().stats().journal.note(engine::Journal::Event::kFallback, site, op);
  if (!FallbackCounts::global().add(op)) return;
  warn_at(site, str(op, " ", site.describe(), " ", complaint));
}

void refuse_layout(const c10::OperatorHandle& op, Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "The TPU has no ", op.schema().name(),
                              " for sparse, nested or quantized tensors. Keep such a tensor on the "
                              "CPU, or make it dense.");
}

void boxed_fallback(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Stack results = fall_back(op, torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

}  // namespace

void note_fallback(const std::string& op, std::string_view complaint) {
  const engine::Site site = Origin::current().site;
  require_fallback_allowed(op, site);
  count_and_warn(op, site, complaint);
}

Stack rehearse(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
               const std::function<at::Tensor(const at::Tensor&)>& stand_in) {
  Stack stack = cpu_arguments(op.schema(), arguments, stand_in, [](const c10::IValue& /*given*/) {
    return at::detail::createCPUGenerator();
  });
  run_on_cpu(op, stack);
  return stack;
}

at::Tensor zeros_of_same_shape(const at::Tensor& tensor) {
  return at::zeros(tensor.sizes(), tensor.scalar_type());
}

Stack fall_back(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                std::string_view complaint) {
  const c10::FunctionSchema& schema = op.schema();
  const engine::Site site = Origin::current().site;
  require_fallback_allowed(schema.name(), site);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              schema.name(),
                              " has no TPU lowering, and no CPU kernel to fall back on.");
  for (const c10::Argument& result : schema.returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(result.alias_info() == nullptr || is_written(result), schema.name(),
                                " returns a view, which the TPU does not have.");
  }

  check_out_overlap(op, arguments);
  Tape::Recorder::spoil();
  const c10::Device device = device_of(arguments);
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;  // On the device, and on the CPU.
  const auto to_cpu = [&](const at::Tensor& tensor) {
    for (const auto& [original, copy] : copies) {
      if (original.is_same(tensor)) return copy;
    }
    return copies.emplace_back(tensor, with_same_gaps(tensor)).second;
  };
  // The device's generator decides the draws, so that seeding it works for these ops too.
  const auto make_generator = [&](const c10::IValue& given) {
    const Draw taken = draw(given.toOptional<at::Generator>(), device.index(), 4);
    return at::detail::createCPUGenerator(mix(mix(0, taken.seed), taken.offset));
  };
  Stack stack = cpu_arguments(schema, arguments, to_cpu, make_generator);
  run_on_cpu(op, stack);
  count_and_warn(schema.name(), site, complaint);

  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!on_device(tensor)) return tensor;
      const at::Tensor copy = to_cpu(tensor);
      if (copy.sizes() != tensor.sizes()) {
        tensor.resize_(copy.sizes());
        if (copy.is_non_overlapping_and_dense()) tensor.as_strided_(copy.sizes(), copy.strides());
      }
      tensor.copy_(copy);
      return tensor;
    });
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    const auto written =
        std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
          return alias != nullptr && argument.alias_info() != nullptr &&
                 *argument.alias_info() == *alias;
        });
    stack[i] =
        written != schema.arguments().end()
            ? arguments[written - schema.arguments().begin()]
            : map_tensors(stack[i], [&](const at::Tensor& tensor) { return tensor.to(device); });
  }
  return stack;
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}
TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}
TORCH_LIBRARY_IMPL(_, NestedTensorPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}
TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&boxed_fallback>());
}

}  // namespace torus::aten
