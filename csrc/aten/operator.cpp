#include "aten/operator.h"

#include <ATen/MemoryOverlap.h>

#include "aten/backend.h"
#include "aten/dtypes.h"
#include "aten/errors.h"
#include "aten/fallback.h"
#include "aten/generator.h"
#include "aten/origin.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

c10::Scalar number_in(const c10::IValue& argument) {
  if (!argument.isTensor()) return argument.toScalar();
  // Python's numbers arrive as tensors of these two types, and `item` costs a dispatch.
  const at::Tensor& tensor = argument.toTensor();
  if (tensor.scalar_type() == at::kDouble)
    return *static_cast<const double*>(tensor.const_data_ptr());
  if (tensor.scalar_type() == at::kLong)
    return *static_cast<const int64_t*>(tensor.const_data_ptr());
  return tensor.item();
}

/// The numbers that a call passes to its program.
struct Numbers {
  c10::ArrayRef<c10::IValue> arguments;
  c10::ArrayRef<const at::Tensor*> tensors;
  Draw random;

  engine::Scalar operator[](const ops::ScalarSlot& slot) const {
    const auto& [index, checked, transform] = slot.source;
    if (index == ops::kRandomSeed) return engine::Scalar::of(slot.dtype, random.seed);
    if (index == ops::kRandomCounter) return engine::Scalar::of(slot.dtype, random.offset / 4);
    const c10::Scalar number = index >= 0 ? number_in(arguments[index])
                                          : tensors[ops::tensor_of_offset(index)]->storage_offset();
    return to_device_scalar(transform != nullptr ? transform(number.toDouble()) : number,
                            slot.dtype, checked);
  }
};

}  // namespace

size_t Operator::KeyHash::operator()(const Signature::Key& key) const {
  uint64_t state = 0;
  for (const uint64_t word : key) state = state * 0x100000001b3ULL + word;
  return mix(0, state);
}

Operator::Results Operator::call(c10::ArrayRef<c10::IValue> arguments) {
  return translating_errors([&] {
    Signature signature(binding_, arguments);
    if (binding_.in_place) check_overlap(signature);
    if (const RecipeRef recipe = recipe_for(signature))
      return follow(*recipe, signature, arguments);

    Results results;
    for (c10::IValue& result : fall_back(binding_.overload, arguments)) {
      results.push_back(std::move(result).toTensor());
    }
    return results;
  });
}

Operator::RecipeRef Operator::recipe_for(const Signature& signature) {
  RecipeRef recipe;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = recipes_.find(signature.key()); found != recipes_.end()) {
      recipe = found->second;
      if (!recipe || signature.offsets_suit(*recipe)) return recipe;
    }
  }
  std::optional<ops::Recipe> traced = signature.trace(recipe.get());
  recipe = traced ? std::make_shared<const ops::Recipe>(std::move(*traced)) : nullptr;
  const std::lock_guard lock(mutex_);
  if (recipes_.size() >= kMaxRecipes) recipes_.clear();
  return recipes_[signature.key()] = recipe;
}

void Operator::check_overlap(const Signature& signature) const {
  const at::Tensor& destination = *signature.tensors()[0];
  if (!binding_.lowering.allows_overlap) at::assert_no_internal_overlap(destination);
  if (binding_.lowering.pointwise == ops::Pointwise::kNo) return;
  for (const at::Tensor* other : signature.tensors().slice(1)) {
    at::assert_no_partial_overlap(destination, *other);
  }
}

Operator::Results Operator::follow(const ops::Recipe& recipe, Signature& signature,
                                   c10::ArrayRef<c10::IValue> arguments) const {
  using Origin = ops::Recipe::Origin;
  engine::Device& device = runtime().device(signature.device());
  Numbers numbers{arguments, signature.tensors()};
  if (recipe.random_words > 0) {
    const auto generator = binding_.generator < 0
                               ? std::nullopt
                               : arguments[binding_.generator].toOptional<at::Generator>();
    numbers.random = draw(generator, signature.device(), recipe.random_words);
  }

  engine::Op op{.fragment = recipe.fragment};
  Results results;
  c10::SmallVector<std::pair<Contents*, engine::Hold>, 3> writes;
  for (const ops::Recipe::Output& output : recipe.outputs) {
    if (output.origin == Origin::kAbsent) {
      results.emplace_back();
      continue;
    }
    const ops::View& view = output.view;
    if (results.empty() && binding_.in_place) {
      results.push_back(*signature.tensors()[0]);
    } else {
      results.emplace_back(make_tensor(signature.device(), scalar_type_of(view.dtype), view.sizes,
                                       view.strides, output.stored->bytes()));
    }

    engine::Hold value;
    if (output.origin == Origin::kComputed) {
      value = engine::Hold(op.outputs.emplace_back(std::make_shared<engine::Value>(output.stored)));
    } else if (output.origin == Origin::kFill) {
      value = engine::Hold(std::make_shared<engine::Value>(output.stored, numbers[output.fill]));
    } else if (output.origin == Origin::kShared) {
      value = signature.values()[output.shared];
    }
    if (value) writes.emplace_back(&contents_of(results.back()), std::move(value));
  }

  const auto commit = [&] {
    for (auto& [contents, value] : writes) contents->set(std::move(value));
  };
  if (!recipe.fragment) {
    commit();
    return results;
  }

  op.scalars.reserve(recipe.scalars.size());
  for (const ops::ScalarSlot& slot : recipe.scalars) op.scalars.push_back(numbers[slot]);
  op.inputs.reserve(recipe.inputs.size());
  for (const int32_t tensor : recipe.inputs)
    op.inputs.push_back(std::move(signature.values()[tensor]));
  signature.values().clear();  // A claim of ours would prevent donation.

  const aten::Origin origin = aten::Origin::current();
  op.site = origin.site;
  op.foreach_call = origin.foreach_call;
  device.record(std::move(op), switches().mode, origin.phase, commit);
  return results;
}

}  // namespace torus::aten
