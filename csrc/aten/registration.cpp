#include "aten/registration.h"

#include <torch/library.h>

#include <map>
#include <sstream>

#include "aten/operator.h"
#include "aten/origin.h"
#include "aten/out_forms.h"
#include "aten/unboxed.h"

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
  explicit LoweredKernel(Operator& lowered, bool returns_list = false)
      : lowered_(lowered), returns_list_(returns_list) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    Operator::Results results = lowered_.call(torch::jit::last(*stack, count));
    torch::jit::drop(*stack, count);
    if (returns_list_)
      return stack->push_back(std::vector<at::Tensor>(results.begin(), results.end()));
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  Operator& lowered_;
  bool returns_list_;
};

/// Gives each position in the op's lists a call of its own, so that equal layers share programs.
class PerTensorKernel final : public c10::OperatorKernel {
 public:
  explicit PerTensorKernel(Operator& lowered) : lowered_(lowered) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const ForeachScope scope;
    const Stack whole = torch::jit::pop(*stack, op.schema().arguments().size());
    const size_t count = whole[0].toListRef().size();
    const auto is_split = [](const c10::IValue& list) {
      return list.isTensorList() && !list.toListRef().empty();
    };
    for (const c10::IValue& list : whole) {
      TORCH_CHECK(!is_split(list) || list.toListRef().size() == count, op.schema().name(),
                  ": the lists of tensors differ in length");
    }
    for (size_t i = 0; i < count; ++i) {
      Stack single = whole;
      for (c10::IValue& list : single) {
        if (is_split(list)) list = c10::List<at::Tensor>({list.toListRef()[i].toTensor()});
      }
      lowered_.call(single);
    }
  }

 private:
  Operator& lowered_;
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
    if (name.starts_with("torus::")) return add_own(lowering, name);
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
    add_out_forms(functional, lowering);
  }

  /// For the kernels that are written by hand in this layer.
  void add_remaining_out_forms() {
    static const ops::Lowering kPlain{.forbids_overlap = true};
    for (const auto& [name, overloads] : overloads_) {
      for (const OperatorHandle& op : overloads) {
        if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) add_out_forms(op, kPlain);
      }
    }
  }

  void add_foreach_ops() {
    for (const auto& [name, overloads] : overloads_) {
      if (!name.starts_with("aten::_foreach_")) continue;
      for (const OperatorHandle& op : overloads) {
        if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
            !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd)) {
          continue;
        }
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

  void add_own(const ops::Lowering& lowering, const std::string& name) {
    const OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    Operator& lowered = operators().try_emplace(name, Binding(op, op, lowering)).first->second;
    const bool returns_list = op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType;
    own_library_.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                        std::make_unique<LoweredKernel>(lowered, returns_list)));
  }

  void add_out_forms(const OperatorHandle& functional, const ops::Lowering& lowering) {
    const std::string& base = functional.schema().name();
    const bool has_in_place_form = lowering.forbids_overlap && overloads_.contains(base + "_") &&
                                   !overloads_.at(base + "_").empty();
    for (const OperatorHandle& op : overloads_.at(base)) {
      if (!is_free(op)) continue;
      if (auto kernel = out_kernel(op, functional, lowering, has_in_place_form)) {
        library_.impl(qualified_name(op).c_str(), std::move(*kernel));
      }
    }
  }

  void add_lowered(const OperatorHandle& op, const OperatorHandle& functional,
                   const ops::Lowering& lowering) {
    Operator& lowered = operators()
                            .try_emplace(qualified_name(op), Binding(op, functional, lowering))
                            .first->second;
    if (lowering.splits_lists) return add_kernel(op, std::make_unique<PerTensorKernel>(lowered));
    if (lowering.has_own_kernel) return;
    if (auto kernel = unboxed_kernel(op.schema(), lowered)) {
      library_.impl(qualified_name(op).c_str(), std::move(*kernel));
    } else {
      add_kernel(op, std::make_unique<LoweredKernel>(lowered));
    }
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
  torch::Library& own_library_ = *new torch::Library(torch::Library::IMPL, "torus",
                                                     DispatchKey::PrivateUse1, __FILE__, __LINE__);
};

}  // namespace

// Their shapes for `torch.compile` and their gradients are registered in Python.
TORCH_LIBRARY(torus, m) {
  m.def("kernel(Tensor[] tensors, str name) -> Tensor[]");
  m.def("ragged_dot(Tensor lhs, Tensor rhs, Tensor ends) -> Tensor");
  m.def("ragged_dot_weight_grad(Tensor lhs, Tensor grad, Tensor ends) -> Tensor");
  m.def(
      "windowed_attention(Tensor[] tensors, int before, int after, float scale) -> (Tensor, "
      "Tensor)");
  m.def(
      "windowed_attention_backward(Tensor grad, Tensor output, Tensor log_total, Tensor[] tensors, "
      "int before, int after, float scale) -> (Tensor, Tensor, Tensor)");
  m.def(
      "paged_attention(Tensor query, Tensor pages, Tensor page_table, Tensor lengths, "
      "Tensor starts, int window, float scale, float soft_cap) -> Tensor");
  m.def("top_k_top_p(Tensor logits, Tensor k, Tensor p) -> Tensor");
  // These three only serve torchvision's, which have shapes and gradients of their own.
  m.def("nms(Tensor boxes, Tensor scores, float threshold) -> (Tensor, Tensor)");
  m.def(
      "roi_align(Tensor input, Tensor rois, float scale, int height, int width, int ratio, "
      "bool aligned) -> Tensor");
  m.def(
      "roi_align_backward(Tensor grad, Tensor rois, float scale, int height, int width, int batch, "
      "int channels, int rows, int columns, int ratio, bool aligned) -> Tensor");
}

Operator& Operator::named(const std::string& name) { return operators().at("aten::" + name); }

void register_kernels() {
  Registrar registrar;
  for (const ops::Lowering& lowering : ops::Registry::global().lowerings()) {
    std::istringstream names(lowering.names);
    for (std::string name; names >> name;) registrar.add(lowering, name);
  }
  registrar.add_remaining_out_forms();
  registrar.add_foreach_ops();
}

}  // namespace torus::aten
