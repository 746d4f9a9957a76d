#include "aten/operator.h"

#include <ATen/ops/_copy_from.h>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/dtypes.h"
#include "aten/errors.h"
#include "aten/fallback.h"
#include "aten/generator.h"
#include "aten/numbers.h"
#include "aten/overlap.h"
#include "aten/padding.h"
#include "aten/storage.h"
#include "aten/tape.h"

namespace torus::aten {
namespace {

/// Returns whether any tensor's storage was changed.
bool pad_unsteady_inputs(const ops::Recipe& recipe, const Signature& signature) {
  if (!switches().dynamic_shapes) return false;
  std::map<int32_t, std::map<int64_t, bounds::History::Place>> tensors;
  for (const auto& [tensor, axis, place] : recipe.unsteady) tensors[tensor][axis] = place;
  bool padded = false;
  for (const auto& [tensor, axes] : tensors) {
    padded = pad_upload(*signature.tensors()[tensor], recipe.history, axes) || padded;
  }
  return padded;
}

}  // namespace

Operator::Results Operator::call(c10::ArrayRef<c10::IValue> arguments) {
  return translating_errors([&]() -> Results {
    Signature signature(binding_, arguments);
    if (binding_.in_place) check_overlap(binding_, signature.tensors());
    check_numbers(binding_, arguments);
    if (const RecipeRef recipe = recipe_for(signature)) {
      if (!recipe->unsteady.empty() && pad_unsteady_inputs(*recipe, signature)) {
        signature.values().clear();
        return call(arguments);
      }
      Results results = follow(*recipe, signature, arguments);
      // Those that go into the arguments come last. A copy that fills its target only shares.
      while (!results.empty() && recipe->outputs[results.size() - 1].destination >= 0) {
        const int32_t destination = recipe->outputs[results.size() - 1].destination;
        at::_copy_from(results.pop_back_val(), *signature.tensors()[destination]);
      }
      return results;
    }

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
      if (!recipe || signature.suits(*recipe)) return recipe;
    }
  }
  std::optional<ops::Recipe> traced = signature.trace(recipe.get());
  recipe = traced ? std::make_shared<const ops::Recipe>(std::move(*traced)) : nullptr;
  const std::lock_guard lock(mutex_);
  if (recipes_.size() >= kMaxRecipes) recipes_.clear();
  return recipes_[signature.key()] = recipe;
}

Operator::Results Operator::follow(const ops::Recipe& recipe, Signature& signature,
                                   c10::ArrayRef<c10::IValue> arguments) const {
  using Origin = ops::Recipe::Origin;
  engine::Device& device = runtime().device(signature.device());
  Numbers numbers{arguments, signature.tensors()};
  Capture* capture = Capture::current();
  if (recipe.random_words > 0) {
    if (capture != nullptr) refuse_capture();
    const auto generator = binding_.generator < 0
                               ? std::nullopt
                               : arguments[binding_.generator].toOptional<at::Generator>();
    if (generator) Tape::Recorder::spoil();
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
      results.emplace_back(make_tensor(make_storage(signature.device(), output.stored->bytes()),
                                       scalar_type_of(view.dtype), view.sizes, view.strides));
    }

    engine::Hold value;
    if (output.origin == Origin::kComputed) {
      value = engine::Hold(op.outputs.push_back(std::make_shared<engine::Value>(
          recipe.fragment->results[op.outputs.size()], output.padding)));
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
    if (recipe.random_words > 0) Tape::Recorder::spoil();
    commit();
    return results;
  }

  for (const ops::ScalarSlot& slot : recipe.scalars) op.scalars.push_back(numbers[slot]);
  for (const int32_t input : recipe.inputs) {
    op.inputs.push_back(
        input >= 0 ? std::move(signature.values()[input])
                   : device.upload(recipe.tables[~input].type, recipe.tables[~input].bytes.data()));
  }
  signature.values().clear();  // A claim of ours would prevent donation.

  if (capture != nullptr) {
    capture->add(op, *recipe.graph);
    commit();
    return results;
  }
  op.site = signature.origin().site;
  op.foreach_call = signature.origin().foreach_call;
  if (const CompiledCall* compiled = CompiledCall::current()) op.region = compiled->region();
  if (Tape::Recorder* recorder = Tape::Recorder::current())
    recorder->add(op, recipe, signature.device());
  device.record(std::move(op), switches().mode, signature.origin().phase, commit);
  warn_of_recompiles();
  return results;
}

}  // namespace torus::aten
