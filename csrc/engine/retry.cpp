#include "engine/retry.h"

#include <algorithm>
#include <set>

namespace torus::engine {
namespace {

int32_t add_input(Segment& part, const ValueRef& value) {
  std::vector<ValueRef>& inputs = part.bindings.inputs;
  const auto index = static_cast<int32_t>(std::ranges::find(inputs, value) - inputs.begin());
  if (index == std::ssize(inputs)) {
    inputs.push_back(value);
    part.plan.inputs.push_back({.fill = value->fill().has_value()});
  }
  return ~index;
}

void donate_at_last_use(std::deque<Segment>& parts, std::set<const Value*> needed_later) {
  for (size_t i = parts.size(); i-- > 0;) {
    auto& [plan, bindings] = parts[i];
    for (const Plan::Write& write : plan.writes) {
      const Value& old = *bindings.inputs[~write.old];
      if (!old.fill() && *old.type() == *bindings.outputs[write.result]->type() &&
          needed_later.insert(&old).second) {
        plan.inputs[~write.old].donated_to = write.result;
      }
    }
    for (const ValueRef& input : bindings.inputs) needed_later.insert(input.get());
  }
}

}  // namespace

std::deque<Segment> split_into_steps(const Plan& plan, const Bindings& whole) {
  std::vector<ValueRef> results;
  for (const ir::FragmentRef& step : plan.steps) {
    for (const TypeRef& type : step->results) results.push_back(std::make_shared<Value>(type));
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) results[plan.outputs[i]] = whole.outputs[i];
  const auto at = [&](int32_t slot) { return slot >= 0 ? results[slot] : whole.inputs[~slot]; };

  std::deque<Segment> parts;
  auto operand = plan.operands.begin();
  auto write = plan.writes.begin();
  auto scalar = whole.scalars.begin();
  auto checked = whole.checked.begin();
  int32_t result = 0;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const ir::Fragment& step = *plan.steps[i];
    Segment& part = parts.emplace_back();
    part.plan.steps = {plan.steps[i]};
    part.bindings = {
        .sites = {whole.sites[i]}, .follows = {whole.follows[i]}, .owner = whole.owner};
    if (!step.checks.empty()) part.bindings.checked = {*checked++};
    for (size_t j = 0; j < step.parameters.size(); ++j) {
      part.plan.operands.push_back(add_input(part, at(*operand++)));
    }
    for (size_t j = 0; j < step.scalars.size(); ++j) part.bindings.scalars.push_back(*scalar++);
    for (int32_t j = 0; j < std::ssize(step.results); ++j, ++result) {
      if (write != plan.writes.end() && write->result == result) {
        const ValueRef old = at(write++->old);
        part.plan.writes.push_back({j, add_input(part, old), old->type()});
      }
      part.bindings.outputs.push_back(results[result]);
      part.plan.outputs.push_back(j);
    }
  }

  std::set<const Value*> kept;
  for (const ValueRef& output : whole.outputs) kept.insert(output.get());
  for (size_t i = 0; i < whole.inputs.size(); ++i) {
    if (!plan.inputs[i].is_donated()) kept.insert(whole.inputs[i].get());
  }
  donate_at_last_use(parts, std::move(kept));
  return parts;
}

}  // namespace torus::engine
