#include "aten/registration.h"

#include <ATen/native/Resize.h>
#include <torch/library.h>

#include <map>
#include <sstream>

#include "aten/operator.h"
#include "aten/origin.h"

namespace torus::aten {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using torch::jit::Stack;

std::string qualified_name(const OperatorHandle& op) { return c10::toString(op.operator_name()); }

std::map<std::string, Operator>& operators() {
  static auto& all = *new std::map<std::string, Operator>();
  return all;
}

class LoweredKernel final : public c10::OperatorKernel {
 public:
  explicit LoweredKernel(Operator& lowered) : lowered_(lowered) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    Operator::Results results = lowered_.call(torch::jit::last(*stack, count));
    torch::jit::drop(*stack, count);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  Operator& lowered_;
};

/// Calls the functional form and copies, which shares the value wherever `out` fills its storage.
class OutKernel final : public c10::OperatorKernel {
 public:
  /// `sources` has, for each argument of `functional`, its position here or -1.
  OutKernel(OperatorHandle functional, const ops::Lowering& lowering, std::vector<int> sources)
      : functional_(std::move(functional)), lowering_(lowering), sources_(std::move(sources)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    const Stack outs = arguments.slice(count - functional_.schema().returns().size()).vec();

    Stack results = functional_arguments(arguments, outs[0].toTensor());
    functional_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::PrivateUse1), &results);
    for (size_t i = 0; i < outs.size(); ++i) write(results[i].toTensor(), outs[i].toTensor());
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), outs.begin(), outs.end());
  }

 private:
  Stack functional_arguments(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& out) const {
    Stack stack;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const std::string& name = functional_.schema().arguments()[i].name();
      stack.push_back(sources_[i] >= 0 ? arguments[sources_[i]] : c10::IValue());
      if (!stack.back().isNone()) continue;
      if (name == "dtype" && lowering_.out_sets_dtype) stack.back() = out.scalar_type();
      if (name == "device") stack.back() = out.device();
    }
    return stack;
  }

  void write(const at::Tensor& result, const at::Tensor& out) const {
    if (!result.defined()) return;
    TORCH_CHECK(out.device() == result.device(), "Expected out tensor to have device ",
                result.device(), ", but got ", out.device(), " instead");
    TORCH_CHECK(!lowering_.out_may_cast || c10::canCast(result.scalar_type(), out.scalar_type()),
                "result type ", result.scalar_type(), " can't be cast to the desired output type ",
                out.scalar_type());
    TORCH_CHECK(lowering_.out_may_cast || result.dtype() == out.dtype(),
                "Expected out tensor to have dtype ", result.dtype(), ", but got ", out.dtype(),
                " instead");
    if (at::native::resize_output(out, result.sizes()) && !result.is_contiguous()) {
      out.as_strided_(result.sizes(), result.strides());
    }
    out.copy_(result);
  }

  OperatorHandle functional_;
  const ops::Lowering& lowering_;
  std::vector<int> sources_;
};

// PyTorch's generic kernel loops over the tensors. The scope tells the queue that it does.
void foreach_kernel(const OperatorHandle& op, Stack* stack) {
  const ForeachScope scope;
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

/// A kernel of ours for such an op would hide it from autograd.
bool gets_gradient_by_decomposing(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU);
}

bool same_type(const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); }

/// If `op` is the `out=` form of `functional`, the `sources` of its OutKernel.
std::optional<std::vector<int>> match_out_form(const c10::FunctionSchema& op,
                                               const c10::FunctionSchema& functional) {
  const auto& given = op.arguments();
  const auto inputs = std::ranges::count_if(given, [](const auto& a) { return !a.is_out(); });
  if (given.size() - inputs != functional.returns().size() || functional.returns().empty())
    return {};

  std::vector<int> sources;
  int next = 0;
  for (const c10::Argument& wanted : functional.arguments()) {
    const std::string& name = wanted.name();
    if (next < inputs && given[next].name() == name && same_type(given[next], wanted)) {
      sources.push_back(next++);
    } else if (name == "dtype" || name == "layout" || name == "device" || name == "pin_memory") {
      sources.push_back(-1);
    } else {
      return {};
    }
  }
  return next == inputs ? std::optional(sources) : std::nullopt;
}

class Registrar {
 public:
  Registrar() {
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (!name.name.starts_with("aten::")) continue;
      if (const auto op = c10::Dispatcher::singleton().findSchema(name))
        overloads_[name.name].push_back(*op);
    }
  }

  void add(const ops::Lowering& lowering, const std::string& name) {
    const size_t dot = name.find('.');
    const std::string base = "aten::" + name.substr(0, dot);
    const OperatorHandle functional = c10::Dispatcher::singleton().findSchemaOrThrow(
        base.c_str(), dot == std::string::npos ? "" : name.c_str() + dot + 1);
    TORCH_CHECK(!gets_gradient_by_decomposing(functional), name, " must be left to PyTorch");
    add_lowered(functional, functional, lowering);

    const auto& arguments = functional.schema().arguments();
    const bool dunder = base.ends_with("__");
    for (const OperatorHandle& op :
         overloads_[dunder ? "aten::__i" + base.substr(8) : base + "_"]) {
      if (is_free(op) && std::ranges::equal(op.schema().arguments(), arguments, same_type)) {
        add_lowered(op, functional, lowering);
      }
    }
    for (const OperatorHandle& op : overloads_[base]) {
      if (auto sources = match_out_form(op.schema(), functional.schema()); sources && is_free(op)) {
        add_kernel(op, std::make_unique<OutKernel>(functional, lowering, std::move(*sources)));
      }
    }
  }

  void add_foreach_ops() {
    for (const auto& [name, overloads] : overloads_) {
      if (!name.starts_with("aten::_foreach_")) continue;
      for (const OperatorHandle& op : overloads) {
        if (!op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd)) continue;
        library_.impl(qualified_name(op).c_str(),
                      torch::CppFunction::makeFromBoxedFunction<&foreach_kernel>());
      }
    }
  }

 private:
  static bool is_free(const OperatorHandle& op) {
    return !op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) &&
           !gets_gradient_by_decomposing(op);
  }

  void add_lowered(const OperatorHandle& op, const OperatorHandle& functional,
                   const ops::Lowering& lowering) {
    Operator& lowered = operators()
                            .try_emplace(qualified_name(op), Binding(op, functional, lowering))
                            .first->second;
    if (!lowering.has_own_kernel) add_kernel(op, std::make_unique<LoweredKernel>(lowered));
  }

  template <class Kernel>
  void add_kernel(const OperatorHandle& op, std::unique_ptr<Kernel> kernel) {
    library_.impl(qualified_name(op).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }

  std::unordered_map<std::string, std::vector<OperatorHandle>> overloads_;
  // Never destroyed, since that would take the kernels away again.
  torch::Library& library_ = *new torch::Library(torch::Library::IMPL, "aten",
                                                 DispatchKey::PrivateUse1, __FILE__, __LINE__);
};

}  // namespace

Operator& Operator::named(const std::string& name) { return operators().at("aten::" + name); }

void register_kernels() {
  Registrar registrar;
  for (const ops::Lowering& lowering : ops::Registry::global().lowerings()) {
    std::istringstream names(lowering.names);
    for (std::string name; names >> name;) registrar.add(lowering, name);
  }
  registrar.add_foreach_ops();
}

}  // namespace torus::aten
