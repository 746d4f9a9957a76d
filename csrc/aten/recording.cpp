#include "aten/recording.h"

#include <c10/core/GradMode.h>

#include <map>

#include "aten/capture.h"
#include "ir/guard.h"

namespace torus::aten {
namespace {

bool can_stand_in(const engine::Hold& old, const engine::Value& value) {
  if (!old || old->is_blank) return false;
  if (old->padding() && value.padding()) {
    return *old->type() == *value.type() && *old->padding() == *value.padding();
  }
  return !old->padding() && !value.padding() && old->type()->dtype == value.type()->dtype &&
         old->type()->elements() == value.type()->elements();
}

std::shared_ptr<const ops::Recipe> copying(const Type& type) {
  constexpr size_t kMaxTypes = 1024;
  thread_local std::map<std::pair<DType, Dims>, std::shared_ptr<const ops::Recipe>> recipes;
  if (recipes.size() > kMaxTypes) recipes.clear();
  auto& recipe = recipes[{type.dtype, type.dims}];
  if (!recipe) {
    recipe = std::make_shared<const ops::Recipe>(
        ops::Recipe{.fragment = ir::copy_fragment(type, type.dims), .inputs = {0}});
  }
  return recipe;
}

}  // namespace

void note_write(engine::Op& op, const engine::Hold& old) {
  const size_t output = op.outputs.size() - 1;
  if (can_stand_in(old, *op.outputs[output])) {
    op.writes.push_back({static_cast<int32_t>(output), old});
  }
}

void overwrite(Contents& contents, engine::Hold value) {
  engine::Hold old = contents.get();
  // A tape would repeat the decision for other values.
  const auto is_safe = [&] {
    return value->fill() || (CompiledCall::current() == nullptr &&
                             runtime().device(contents.device()).is_sound(value));
  };
  if (old.ref() == value.ref()) return;
  if (!can_stand_in(old, *value.ref()) || Capture::current() != nullptr || is_safe()) {
    return contents.set(std::move(value));
  }

  const auto recipe = copying(*value->type());
  engine::Op op{.fragment = recipe->fragment};
  op.autograd.writes_quietly = !c10::GradMode::is_enabled();
  engine::Hold copy(
      op.outputs.push_back(std::make_shared<engine::Value>(value->type(), value->padding())));
  op.inputs.push_back(std::move(value));
  op.writes.push_back({0, std::move(old)});
  record(std::move(op), *recipe, Origin::current(), contents.device(), [&] {
    contents.set(std::move(copy));
    return true;
  });
}

}  // namespace torus::aten
