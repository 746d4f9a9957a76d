#include "aten/overlap.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "aten/fallback.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

using Tensors = c10::SmallVector<at::Tensor, 4>;

void add_device_tensors(const c10::IValue& argument, Tensors& tensors) {
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) add_device_tensors(element, tensors);
  } else if (argument.isTensor() && argument.toTensor().defined() &&
             on_device(argument.toTensor()) && argument.toTensor().has_storage()) {
    tensors.push_back(argument.toTensor());
  }
}

/// Runs the CPU's kernel on zeros that share memory as `tensors` do. Each has a rule of its own.
void ask_cpu(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
             const Tensors& tensors) {
  struct Stretch {
    int64_t first = std::numeric_limits<int64_t>::max();
    int64_t end = 0;
    at::Tensor zeros;
  };
  constexpr int64_t kAlignment = 16;
  std::map<const void*, Stretch> stretches;
  for (const at::Tensor& tensor : tensors) {
    Stretch& stretch = stretches[tensor.storage().unsafeGetStorageImpl()];
    const int64_t first = tensor.storage_offset() * tensor.element_size();
    stretch.first = std::min(stretch.first, first / kAlignment * kAlignment);
    stretch.end = std::max(stretch.end, first + view_of(tensor).span() * tensor.element_size());
  }
  std::map<const void*, at::Tensor> made;  // A tensor overlaps itself even with no elements.
  const auto stand_in = [&](const at::Tensor& tensor) {
    auto& [first, end, zeros] = stretches.at(tensor.storage().unsafeGetStorageImpl());
    if (!zeros.defined()) zeros = at::zeros({end - first}, at::kByte);
    const at::Tensor view = at::empty({0}, tensor.scalar_type());
    view.set_(zeros.storage(), tensor.storage_offset() - first / tensor.element_size(),
              tensor.sizes(), tensor.strides());
    return made.try_emplace(tensor.unsafeGetTensorImpl(), view).first->second;
  };
  try {
    rehearse(op, arguments, stand_in);
  } catch (const c10::Error& error) {
    // Any other complaint may be of the zeros, as that a matrix is singular.
    if (error.msg().find("single memory location") != std::string::npos) throw;
  }
}

}  // namespace

void check_overlap(const Binding& binding, c10::ArrayRef<const at::Tensor*> tensors) {
  const ops::Lowering& lowering = binding.lowering;
  const at::Tensor& destination = *tensors[0];
  if (!lowering.allows_overlap) at::assert_no_internal_overlap(destination);
  for (size_t i = 1; i < tensors.size(); ++i) {
    const at::Tensor& operand = *tensors[i];
    if (!operand.is_alias_of(destination)) continue;
    const std::string& op = binding.overload.schema().name();
    if (lowering.forbids_overlap || (op == "aten::index_fill_" && i == 1)) {
      at::assert_no_overlap(destination, operand);
    } else if (lowering.pointwise != ops::Pointwise::kNo || op == "aten::copy_" ||
               (op == "aten::masked_fill_" && i == 1)) {
      at::assert_no_partial_overlap(destination, operand);
    }
  }
}

void check_out_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                       const ops::Lowering& lowering, bool has_in_place_form) {
  Tensors read;
  Tensors written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    add_device_tensors(arguments[i], alias != nullptr && alias->isWrite() ? written : read);
  }
  bool in_doubt = false;
  for (const at::Tensor& out : written) {
    for (size_t i = 0; i < read.size(); ++i) {
      if (!read[i].is_alias_of(out)) continue;
      if (lowering.pointwise != ops::Pointwise::kNo) at::assert_no_partial_overlap(out, read[i]);
      const at::MemOverlapStatus status = at::get_overlap_status(out, read[i]);
      const bool must_differ = lowering.forbids_overlap && (i > 0 || !has_in_place_form);
      in_doubt = in_doubt || status == at::MemOverlapStatus::Partial ||
                 (status == at::MemOverlapStatus::Full && must_differ);
    }
  }
  if (!in_doubt || !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return;
  // Several of the CPU's kernels would write past the end of an expanded tensor.
  for (const at::Tensor& out : written) at::assert_no_internal_overlap(out);
  read.append(written);
  ask_cpu(op, arguments, read);
}

}  // namespace torus::aten
