#include "aten/out_forms.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "aten/fallback.h"
#include "aten/operator.h"
#include "aten/overlap.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using torch::jit::Stack;

/// These leave an `out` as it is, strides and all, if it has the right number of elements.
bool fills_any_shape(const std::string& op) {
  return op == "aten::arange" || op == "aten::linspace" || op == "aten::logspace";
}

/// Calls the functional form and copies, which shares the value wherever `out` fills its storage.
class OutKernel final : public c10::OperatorKernel {
 public:
  /// `sources` has, for each argument of `functional`, its position here or -1.
  OutKernel(OperatorHandle functional, const ops::Lowering& lowering, std::vector<int> sources,
            bool has_in_place_form)
      : functional_(std::move(functional)),
        lowering_(lowering),
        sources_(std::move(sources)),
        has_in_place_form_(has_in_place_form),
        fills_any_shape_(fills_any_shape(functional_.schema().name())) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    const Stack outs = arguments.slice(count - functional_.schema().returns().size()).vec();

    Stack results = functional_arguments(arguments, outs[0].toTensor());
    check_outs(outs);
    check_out_overlap(op, arguments, lowering_, has_in_place_form_);
    functional_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::PrivateUse1), &results);
    if (std::ranges::equal(results, outs, [&](const auto& a, const auto& b) {
          return suits(a.toTensor(), b.toTensor());
        })) {
      for (size_t i = 0; i < outs.size(); ++i) {
        at::Tensor out = outs[i].toTensor();
        at::Tensor result = results[i].toTensor();
        if (!result.defined() || !out.defined()) continue;
        if (fills_any_shape_ && result.numel() == out.numel()) result = result.view(out.sizes());
        write_out(result, out, lowering_.out_is_contiguous);
      }
    } else {
      // The CPU's kernel has the error that users know, or else a rule of its own for this dtype.
      rehearse(op, arguments, zeros_of_same_shape);
      fall_back(op, arguments);
    }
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

  void check_outs(const Stack& outs) const {
    const at::Tensor& out = outs[0].toTensor();
    if (lowering_.forbids_overlap) at::assert_no_internal_overlap(out);
    for (size_t i = 1; i < outs.size(); ++i) {
      const at::MemOverlapStatus status = at::get_overlap_status(out, outs[i].toTensor());
      TORCH_CHECK_VALUE(
          status != at::MemOverlapStatus::Full && status != at::MemOverlapStatus::Partial,
          functional_.schema().name(), ": the out tensors must not overlap");
    }
  }

  bool suits(const at::Tensor& result, const at::Tensor& out) const {
    if (!result.defined() || !out.defined()) return true;
    return lowering_.out_may_cast || result.dtype() == out.dtype();
  }

  OperatorHandle functional_;
  const ops::Lowering& lowering_;
  std::vector<int> sources_;
  bool has_in_place_form_;
  bool fills_any_shape_;
};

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
    if (next < inputs && given[next].name() == name && *given[next].type() == *wanted.type()) {
      sources.push_back(next++);
    } else if (name == "dtype" || name == "layout" || name == "device" || name == "pin_memory") {
      sources.push_back(-1);
    } else {
      return {};
    }
  }
  return next == inputs ? std::optional(sources) : std::nullopt;
}

}  // namespace

std::optional<torch::CppFunction> out_kernel(const OperatorHandle& op,
                                             const OperatorHandle& functional,
                                             const ops::Lowering& lowering,
                                             bool has_in_place_form) {
  auto sources = match_out_form(op.schema(), functional.schema());
  if (!sources) return std::nullopt;
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<OutKernel>(functional, lowering, std::move(*sources), has_in_place_form));
}

at::Tensor& write_out(const at::Tensor& result, at::Tensor& out, bool contiguous) {
  TORCH_CHECK(out.device() == result.device(), "Expected out tensor to have device ",
              result.device(), ", but got ", out.device(), " instead");
  TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), "result type ",
              result.scalar_type(), " can't be cast to the desired output type ",
              out.scalar_type());
  if (at::native::resize_output(out, result.sizes()) && !contiguous && !result.is_contiguous()) {
    out.resize_({view_of(result).span()}).as_strided_(result.sizes(), result.strides());
  }
  return out.copy_(result);
}

}  // namespace torus::aten
