#include "aten/operator.h"

#include <ATen/ops/_copy_from.h>
#include <c10/core/GradMode.h>

#include "aten/backend.h"
#include "aten/backward.h"
#include "aten/capture.h"
#include "aten/dtypes.h"
#include "aten/errors.h"
#include "aten/fallback.h"
#include "aten/generator.h"
#include "aten/numbers.h"
#include "aten/overlap.h"
#include "aten/padding.h"
#include "aten/recording.h"
#include "aten/tpu_limits.h"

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

/// The tensor that `output` goes into, if it can take the place of that one's whole value. Else -1.
int32_t direct_destination(const ops::Recipe::Output& output,
                           c10::ArrayRef<const at::Tensor*> tensors) {
  if (output.destination < 0 || output.origin != ops::Recipe::Origin::kComputed) return -1;
  const at::Tensor& tensor = *tensors[output.destination];
  const bool fits = fills_storage(tensor) && !tensor.is_conj() && !tensor.is_neg() &&
                    tensor.scalar_type() == scalar_type_of(output.view.dtype) &&
                    tensor.strides() == c10::IntArrayRef(output.view.strides);
  return fits ? output.destination : -1;
}

engine::Op::Autograd autograd_of(const ops::Recipe& recipe, const Signature& signature,
                                 bool in_place) {
  const auto tensors = signature.tensors();
  const bool is_on = c10::GradMode::is_enabled();
  const bool is_forward = !signature.origin().site.backward;
  engine::Op::Autograd autograd{
      .is_on = is_on,
      .is_differentiated =
          is_on && std::ranges::any_of(
                       tensors, [](const at::Tensor* tensor) { return tensor->requires_grad(); }),
      .writes_quietly = in_place && !is_on && is_forward};
  if (in_place || !is_forward || signature.origin().foreach_call != 0) return autograd;
  for (size_t i = 0; i < std::min<size_t>(recipe.inputs.size(), 32); ++i) {
    const int32_t input = recipe.inputs[i];
    if (input >= 0 && host().is_parameter(*tensors[input])) autograd.parameters |= 1U << i;
  }
  return autograd;
}

/// A backward pass that an error ended early may have left a gradient with no contents. The next
/// one starts it afresh. Returns whether this is that case.
bool forget_lost_gradient(Signature& signature) {
  const bool is_lost = signature.origin().site.backward &&
                       runtime().device(signature.device()).is_lost(signature.values()[0]) &&
                       is_accumulating_gradient();
  if (is_lost) contents_of(*signature.tensors()[0]).set({});
  return is_lost;
}

}  // namespace

Operator::Results Operator::call(c10::ArrayRef<c10::IValue> arguments) {
  return translating_errors([&] {
    Results results;
    while (!attempt(arguments, results)) results.clear();
    return results;
  });
}

bool Operator::attempt(c10::ArrayRef<c10::IValue> arguments, Results& results) {
  Signature signature(binding_, arguments);
  if (binding_.in_place) {
    check_overlap(binding_, signature.tensors());
    if (forget_lost_gradient(signature)) return false;
  }
  check_numbers(binding_, arguments);
  const RecipeRef recipe = recipe_for(signature);
  if (!recipe) {
    if (retype_doubles_on_host(signature.tensors())) return false;
    for (c10::IValue& result : fall_back(binding_.overload, arguments)) {
      results.push_back(std::move(result).toTensor());
    }
    return true;
  }
  if (!recipe->unsteady.empty() && pad_unsteady_inputs(*recipe, signature)) return false;

  if (!follow(*recipe, signature, arguments, results)) return false;
  // Those that go into the arguments come last.
  while (!results.empty() && recipe->outputs[results.size() - 1].destination >= 0) {
    const at::Tensor& destination =
        *signature.tensors()[recipe->outputs[results.size() - 1].destination];
    const at::Tensor result = results.pop_back_val();
    if (!result.is_same(destination)) at::_copy_from(result, destination);
  }
  return true;
}

Operator::RecipeRef Operator::recipe_for(const Signature& signature) {
  RecipeRef recipe;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = recipes_.find(signature.key()); found != recipes_.end()) {
      recipe = found->second;
      if (!recipe || signature.suits(*recipe)) return recipe;
    } else if (const auto kin = recipes_.find(signature.family()); kin != recipes_.end()) {
      recipe = kin->second;  // It knows which offsets change.
    }
  }
  std::optional<ops::Recipe> traced = signature.trace(recipe.get());
  if (traced && traced->fragment && !stays_on_device(*traced->fragment, signature)) traced.reset();
  recipe = traced ? std::make_shared<const ops::Recipe>(std::move(*traced)) : nullptr;
  const std::lock_guard lock(mutex_);
  if (recipes_.size() >= kMaxRecipes) recipes_.clear();
  recipes_[signature.family()] = recipe;
  return recipes_[signature.key()] = recipe;
}

bool Operator::follow(const ops::Recipe& recipe, Signature& signature,
                      c10::ArrayRef<c10::IValue> arguments, Results& results) const {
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
  c10::SmallVector<std::pair<Contents*, engine::Hold>, 3> writes;
  // A write to a view rewrites the whole storage, so it must find there what it has read.
  engine::ValueRef expected;
  engine::Hold shared_in_place;
  for (const ops::Recipe::Output& output : recipe.outputs) {
    if (output.origin == Origin::kAbsent) {
      results.emplace_back();
      continue;
    }
    const bool in_place = results.empty() && binding_.in_place;
    const int32_t target = in_place ? 0 : direct_destination(output, signature.tensors());
    const ops::View& view = output.view;
    if (target >= 0) {
      results.push_back(*signature.tensors()[target]);
    } else {
      results.emplace_back(make_tensor(make_storage(signature.device(), output.stored->bytes()),
                                       scalar_type_of(view.dtype), view.sizes, view.strides));
    }

    engine::Hold value;
    if (output.origin == Origin::kComputed) {
      value = engine::Hold(op.outputs.push_back(std::make_shared<engine::Value>(
          recipe.fragment->results[op.outputs.size()], output.padding)));
      if (target >= 0) note_write(op, signature.values()[target]);
      if (in_place) expected = signature.values()[0].ref();
    } else if (output.origin == Origin::kFill) {
      value = engine::Hold(std::make_shared<engine::Value>(output.stored, numbers[output.fill]));
    } else if (output.origin == Origin::kShared && !in_place) {
      value = signature.values()[output.shared];
    } else if (output.origin == Origin::kShared &&
               signature.values()[output.shared].ref() != signature.values()[0].ref()) {
      shared_in_place = signature.values()[output.shared];
    }
    if (value) writes.emplace_back(&contents_of(results.back()), std::move(value));
  }

  const auto commit = [&] {
    for (auto& [contents, value] : writes) {
      if (!expected) {
        contents->set(std::move(value));
      } else if (!contents->replace(std::exchange(expected, nullptr).get(), std::move(value))) {
        return false;
      }
    }
    return true;
  };
  if (recipe.fragment) {
    op.autograd = autograd_of(recipe, signature, binding_.in_place);
    for (const ops::ScalarSlot& slot : recipe.scalars) op.scalars.push_back(numbers[slot]);
    for (const int32_t input : recipe.inputs) {
      op.inputs.push_back(input >= 0 ? std::move(signature.values()[input])
                                     : device.upload(recipe.tables[~input].type,
                                                     recipe.tables[~input].bytes.data()));
    }
  } else if (recipe.random_words > 0) {
    Tape::Recorder::spoil();
  }
  signature.values().clear();  // A claim of ours would prevent donation.

  if (recipe.fragment && capture != nullptr) capture->add(op, *recipe.graph);
  const bool is_queued = recipe.fragment && capture == nullptr;
  if (!(is_queued ? record(std::move(op), recipe, signature.origin(), signature.device(), commit)
                  : commit())) {
    return false;
  }
  if (shared_in_place) overwrite(contents_of(results[0]), std::move(shared_in_place));
  return true;
}

}  // namespace torus::aten
