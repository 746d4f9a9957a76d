#include "engine/replay.h"

#include <algorithm>

namespace torus::engine {

HostArray HostArray::of(const pjrt::Plugin& plugin, PJRT_Buffer* buffer, const Type& type) {
  HostArray array{type, std::vector<std::byte>(type.bytes())};
  pjrt::copy_to_host(plugin, buffer, type.dims.size(), array.bytes).wait();
  return array;
}

Replay::Replay(const Audit::Place& place, const Program& program,
               const std::vector<HostArray>& arguments)
    : place_(place),
      plan_(program.plan),
      given_(arguments),
      arguments_(arguments.size()),
      next_scalar_(plan_.inputs.size()) {
  auto slot = plan_.operands.begin();
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    Plan single = Plan::of(plan_.steps[i]);
    for (Plan::Input& input : single.inputs) {
      input.fill = *slot < 0 && plan_.inputs[~*slot].fill;
      ++slot;
    }
    steps_.push_back(place.compiler.find(std::move(single), {program.sites[i]}).program);
  }
}

PJRT_Buffer* Replay::argument(size_t index) {
  pjrt::Buffer& buffer = arguments_[index];
  if (!buffer) {
    buffer = place_.client.upload(place_.device, given_[index].type, given_[index].bytes.data());
  }
  return buffer.get();
}

std::vector<HostArray> Replay::advance() {
  const ir::Fragment& step = *plan_.steps[next_step_];
  const auto slots = std::span(plan_.operands).subspan(next_operand_, step.parameters.size());
  std::vector<PJRT_Buffer*> operands;
  for (const int32_t slot : slots) {
    operands.push_back(slot < 0 ? argument(~slot) : results_[slot].get());
  }
  for (size_t i = 0; i < step.scalars.size(); ++i) operands.push_back(argument(next_scalar_++));
  pjrt::Execution execution = steps_[next_step_++]->executable.get().execute(
      place_.device, operands, step.results.size() + (step.checks.empty() ? 0 : 1));
  execution.done.wait();

  std::vector<HostArray> results;
  for (size_t i = 0; i < step.results.size(); ++i) {
    results_.push_back(std::move(execution.outputs[i]));
    results.push_back(
        HostArray::of(place_.client.plugin(), results_.back().get(), *step.results[i]));
  }
  next_operand_ += slots.size();
  const auto later = std::span(plan_.operands).subspan(next_operand_);
  for (const int32_t slot : slots) {
    if (std::ranges::count(later, slot) == 0) (slot < 0 ? arguments_[~slot] : results_[slot]) = {};
  }
  return results;
}

}  // namespace torus::engine
