#include "engine/plan.h"

#include <algorithm>
#include <span>

#include "pjrt/compile_options.h"

namespace torus::engine {

Plan Plan::of(ir::FragmentRef fragment, std::string options) {
  Plan plan{.options = std::move(options)};
  for (int32_t i = 0; i < std::ssize(fragment->parameters); ++i) {
    plan.operands.push_back(~i);
    plan.inputs.emplace_back();
  }
  for (int32_t i = 0; i < std::ssize(fragment->results); ++i) plan.outputs.push_back(i);
  plan.steps.push_back(std::move(fragment));
  return plan;
}

bool Plan::operator==(const Plan& other) const {
  const auto same = [](const ir::FragmentRef& a, const ir::FragmentRef& b) {
    return a == b || a->digest == b->digest;
  };
  return operands == other.operands && inputs == other.inputs && outputs == other.outputs &&
         writes == other.writes && options == other.options &&
         std::ranges::equal(steps, other.steps, same);
}

uint64_t Plan::hash() const {
  uint64_t state = 0;
  for (const ir::FragmentRef& step : steps) state = mix(state, step->digest.low);
  for (const int32_t slot : operands) state = mix(state, slot);
  for (const int32_t slot : outputs) state = mix(state, slot);
  for (const Input& input : inputs) state = mix(state, input.fill ? -2 : input.donated_to);
  return state;
}

Digest Plan::digest() const {
  std::vector<uint64_t> words{steps.size(), inputs.size(), outputs.size(), writes.size()};
  const auto add = [&](auto... numbers) { (words.push_back(static_cast<uint64_t>(numbers)), ...); };
  for (const ir::FragmentRef& step : steps) add(step->digest.low, step->digest.high);
  words.insert(words.end(), operands.begin(), operands.end());
  words.insert(words.end(), outputs.begin(), outputs.end());
  for (const Input& input : inputs) add(input.fill, input.donated_to);
  for (const Write& write : writes) {
    add(write.result, write.old, write.follows, write.old_type->dims.size());
    words.insert(words.end(), write.old_type->dims.begin(), write.old_type->dims.end());
  }
  const auto [low, high] = Digest::of(options);
  add(low, high);
  return Digest::of(words);
}

int64_t Plan::checked_steps() const {
  return std::ranges::count_if(steps, [](const auto& step) { return !step->checks.empty(); });
}

int64_t Plan::operation_count() const {
  int64_t count = std::ranges::count_if(inputs, &Input::fill);
  for (const ir::FragmentRef& step : steps) count += step->operation_count;
  return count;
}

size_t Plan::argument_count() const {
  size_t count = inputs.size();
  for (const ir::FragmentRef& step : steps) count += step->scalars.size();
  return count;
}

std::string Plan::options_in(ir::Dialect dialect) const {
  if (dialect != ir::Dialect::kCpu) return options;
  const bool has_kernels =
      std::ranges::any_of(steps, [](const auto& step) { return !step->callees.empty(); });
  return pjrt::encode_flags({{"xla_disable_hlo_passes", ir::disabled_cpu_passes(has_kernels)}}) +
         options;
}

size_t costliest_of(const std::vector<ir::FragmentRef>& steps) {
  const auto cost = [](const ir::FragmentRef& step) {
    std::pair<double, int64_t> total;
    for (const ir::Product& product : step->products) {
      total.first += static_cast<double>(product.batch * product.rows) *
                     static_cast<double>(product.depth * product.columns);
    }
    for (const TypeRef& result : step->results) total.second += result->bytes();
    return total;
  };
  return std::ranges::max_element(steps, {}, cost) - steps.begin();
}

std::string Plan::name(const std::vector<Site>& sites) const {
  const size_t step = costliest_of(steps);
  std::string text = str(sites[step].backward ? "backward_" : "", sites[step].location().function,
                         "_", steps[step]->short_name(), "_", std::hex, hash() & 0xffff);
  std::erase_if(text, [](unsigned char c) {
    return c > '~' || (std::isalnum(c) == 0 && c != '.' && c != '_');
  });
  return std::isalpha(text[0]) != 0 ? text : "torus" + text;
}

}  // namespace torus::engine
