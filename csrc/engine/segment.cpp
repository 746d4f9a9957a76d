#include "engine/segment.h"

#include <algorithm>

namespace torus::engine {
namespace {

// Going backwards, a dropped op lets go of its inputs, which may make their producers useless too.
void drop_dead_ops(std::span<Op> ops) {
  for (size_t i = ops.size(); i-- > 0;) {
    Op& op = ops[i];
    if (op.fragment->checks.empty() && std::ranges::none_of(op.outputs, &Value::wanted)) {
      op = {};
    }
  }
}

}  // namespace

Segment seal(std::span<Op> ops) {
  static std::atomic<uint64_t> segments = 0;
  const uint64_t id = ++segments;
  Segment segment;
  Plan& plan = segment.plan;
  Bindings& bindings = segment.bindings;
  if (!ops.empty() && ops[0].region) plan.options = ops[0].region->options;
  drop_dead_ops(ops);

  plan.steps.reserve(ops.size());
  plan.operands.reserve(2 * ops.size());
  bindings.sites.reserve(ops.size());
  bindings.inputs.reserve(ops.size());
  plan.inputs.reserve(ops.size());

  struct Result {
    ValueRef value;
    int32_t replaces;  // The input whose storage it has come to fill, or -1.
  };
  std::vector<Result> results;
  results.reserve(ops.size());

  const auto slot_of = [&](Hold& source) {
    const Hold value = std::move(source);
    if (value->segment == id) return value->slot;
    value->segment = id;
    value->slot = ~static_cast<int32_t>(plan.inputs.size());
    plan.inputs.push_back({.fill = value->fill().has_value()});
    if (value->arrival) bindings.awaited.push_back(value->arrival);
    return bindings.inputs.emplace_back(value.ref())->slot;
  };
  const auto input_behind = [&](int32_t slot) { return slot < 0 ? ~slot : results[slot].replaces; };

  for (Op& op : ops) {
    if (!op.fragment) continue;
    const size_t first_operand = plan.operands.size();
    for (Hold& input : op.inputs) plan.operands.push_back(slot_of(input));

    const std::vector<int32_t>& overwrites = op.fragment->overwrites;
    Op::Write* write = op.writes.begin();
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      int32_t replaces = -1;
      if (write != op.writes.end() && std::cmp_equal(write->output, i)) {
        TypeRef type = write->old->type();
        const int32_t old = slot_of(write++->old);
        plan.writes.push_back({static_cast<int32_t>(results.size()), old, std::move(type),
                               op.follows && !bindings.checked.empty()});
        replaces = input_behind(old);
      } else if (i < overwrites.size() && overwrites[i] >= 0) {
        replaces = input_behind(plan.operands[first_operand + overwrites[i]]);
      }
      op.outputs[i]->segment = id;
      op.outputs[i]->slot = static_cast<int32_t>(results.size());
      results.push_back({std::move(op.outputs[i]), replaces});
    }
    bindings.scalars.insert(bindings.scalars.end(), op.scalars.begin(), op.scalars.end());
    bindings.sites.push_back(op.site);
    bindings.follows.push_back(op.follows);
    if (!op.fragment->checks.empty()) bindings.checked.push_back(op.fragment);
    if (op.joint) bindings.joint = std::move(op.joint);
    plan.steps.push_back(std::move(op.fragment));
  }
  if (bindings.joint) plan.options += bindings.joint->options;

  for (auto& [value, replaces] : results) {
    if (!value->wanted()) continue;
    if (replaces >= 0) {
      Plan::Input& input = plan.inputs[replaces];
      const Value& old = *bindings.inputs[replaces];
      if (!input.fill && !input.is_donated() && !old.wanted() && *old.type() == *value->type()) {
        input.donated_to = static_cast<int32_t>(plan.outputs.size());
        bindings.awaited.insert(bindings.awaited.end(), old.borrowers.begin(), old.borrowers.end());
      }
    }
    plan.outputs.push_back(value->slot);
    bindings.outputs.push_back(std::move(value));
  }
  // Another thread may have dropped the last wanted value meanwhile.
  if (plan.outputs.empty() && plan.checked_steps() == 0) return {};
  return segment;
}

}  // namespace torus::engine
