#include "engine/dry_run.h"

#include "base/tiles.h"

namespace torus::engine {

void DryRun::begin_life(const ValueRef& value, Site site) {
  const int64_t bytes = is_tiled_ ? tiled_bytes(*value->type()) : value->type()->bytes();
  value->charge(bytes, ledger_);
  value->life = std::make_shared<Life>(bytes, site, event_count_.load(), event_count_);
  value->life->value = value;
  record_.lives.push_back(value->life);
}

void DryRun::launch(ProgramRef program, const Bindings& bindings) {
  const Plan& plan = program->plan;
  const std::lock_guard lock(mutex_);
  record_.events.push_back({std::move(program), bindings.sites, ledger_});
  cast_shadows(plan, bindings);

  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    if (plan.inputs[i].is_donated()) bindings.inputs[i]->release_buffer();
  }
  std::vector<Site> makers;  // Of each result.
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    makers.insert(makers.end(), plan.steps[i]->results.size(), bindings.sites[i]);
  }
  for (size_t i = 0; i < bindings.outputs.size(); ++i) {
    begin_life(bindings.outputs[i], makers[plan.outputs[i]]);
  }
  ++event_count_;
}

void DryRun::upload(const ValueRef& value, const void* data, Site site) {
  const std::lock_guard lock(mutex_);
  record_.events.push_back({nullptr, {site}, ledger_});
  value->shadow = shadow_of_data(value->type(), data);
  begin_life(value, site);
  ++event_count_;
}

void DryRun::read(const Value& value, std::span<std::byte> destination) {
  const std::lock_guard lock(mutex_);
  reader_.read(value, destination);
}

DryRun::Record DryRun::take() {
  const std::lock_guard lock(mutex_);
  for (const auto& life : record_.lives) {
    if (const ValueRef value = life->value.lock()) life->role = value->role.load();
  }
  return std::exchange(record_, {});
}

}  // namespace torus::engine
