#include "engine/journal.h"

#include <algorithm>
#include <utility>

namespace torus::engine {
namespace {

constexpr size_t kMaxForms = 64;
constexpr size_t kMaxOps = 1 << 14;

uint64_t key_of(const ir::Fragment& step, Site site) {
  return mix(mix(step.name_hash, site.id), site.backward ? 1 : 0);
}

/// What a user could see of the difference between two calls of one op.
std::vector<std::string> differences(const ir::Fragment& was, const ir::Fragment& now) {
  if (was.operands.size() != now.operands.size()) {
    return {
        str("the number of inputs went from ", was.operands.size(), " to ", now.operands.size())};
  }
  std::vector<std::string> found;
  for (size_t i = 0; i < now.operands.size(); ++i) {
    const Type& a = was.operands[i];
    const Type& b = now.operands[i];
    if (a.dtype != b.dtype) {
      found.push_back(str("the dtype went from ", a.dtype, " to ", b.dtype, " in input ", i));
    }
    if (a.dims.size() != b.dims.size()) {
      found.push_back(str("the shape went from ", a.dims, " to ", b.dims, " in input ", i));
      continue;
    }
    for (size_t axis = 0; axis < a.dims.size(); ++axis) {
      if (a.dims[axis] == b.dims[axis]) continue;
      found.push_back(str("dimension ", axis, " went from ", a.dims[axis], " to ", b.dims[axis],
                          " in input ", i));
    }
  }
  if (was.arguments != now.arguments) {
    found.push_back(str("the arguments went from (", was.arguments, ") to (", now.arguments, ")"));
  }
  if (!found.empty() || !was.bounds.empty()) return found;
  for (size_t i = 0; i < std::min(was.parameters.size(), now.parameters.size()); ++i) {
    if (was.parameters[i]->elements() == now.parameters[i]->elements()) continue;
    return {str("an input is a view of a tensor that was ", was.parameters[i]->dims, " and is ",
                now.parameters[i]->dims)};
  }
  return found;
}

struct Cause {
  std::string text;
  /// A move to another bound happens only so many times.
  bool may_recur = true;
};

Cause explain(const std::vector<ir::FragmentRef>& earlier, const ir::Fragment& now) {
  // The nearest, and of those the latest: one line may serve layers of several sizes.
  const ir::Fragment* was = nullptr;
  std::vector<std::string> found;
  for (const ir::FragmentRef& form : earlier) {
    std::vector<std::string> changes = differences(*form, now);
    if (was != nullptr && changes.size() > found.size()) continue;
    was = form.get();
    found = std::move(changes);
  }
  const bool same_bounds = was->bounds == now.bounds;
  std::string text = now.op_name + ": ";
  if (!found.empty()) {
    text += found[0];
  } else {
    text += same_bounds ? "an input's strides or offset, or the precision, changed"
                        : "its padding changed";
  }
  if (same_bounds || now.bounds.empty()) return {text};
  return {str(text, ", with a new bound of ", std::ranges::max(now.bounds)), false};
}

}  // namespace

void Journal::note_compile(const Plan& plan, const std::vector<Site>& sites, int64_t turn) {
  const std::lock_guard lock(mutex_);
  note_findings(plan, sites);
  if (forms_.size() > kMaxOps) forms_.clear();
  const auto has = [](const std::vector<ir::FragmentRef>& forms, const ir::Fragment& step) {
    return std::ranges::any_of(forms,
                               [&](const auto& form) { return form->digest == step.digest; });
  };

  // It is blamed on the first op that has changed, or else on the first that is new.
  std::optional<size_t> changed;
  std::optional<size_t> unseen;
  for (size_t i = 0; i < plan.steps.size() && !changed; ++i) {
    const std::vector<ir::FragmentRef>& forms = forms_[key_of(*plan.steps[i], sites[i])];
    if (forms.empty()) {
      unseen = unseen.value_or(i);
    } else if (!has(forms, *plan.steps[i])) {
      changed = i;
    }
  }
  const size_t blamed = changed.value_or(unseen.value_or(0));
  Cause cause{.may_recur = changed || !unseen};
  if (changed) {
    cause = explain(forms_[key_of(*plan.steps[blamed], sites[blamed])], *plan.steps[blamed]);
  } else if (!unseen) {
    cause.text = "known ops ran in another order, or other results of theirs were kept";
  }
  add(Event::kCompile, sites[blamed], cause.text);
  if (cause.may_recur) count_recompile(sites[blamed], turn, cause.text);

  for (size_t i = 0; i < plan.steps.size(); ++i) {
    std::vector<ir::FragmentRef>& forms = forms_[key_of(*plan.steps[i], sites[i])];
    if (has(forms, *plan.steps[i])) continue;
    if (forms.size() == kMaxForms) forms.erase(forms.begin());
    forms.push_back(plan.steps[i]);
  }
}

void Journal::note_findings(const Plan& plan, const std::vector<Site>& sites) {
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    ir::BrokenRules broken = plan.steps[i]->broken_rules;
    if (i == 0) broken |= ir::rules_broken_by_arguments(plan.argument_count());
    for (size_t rule = 0; broken.any(); ++rule, broken >>= 1) {
      if (broken[0])
        findings_.insert({rule, plan.steps[i]->op_name, sites[i].id, sites[i].backward});
    }
  }
}

void Journal::count_recompile(Site site, int64_t turn, const std::string& cause) {
  Streak& streak = streaks_[site.id];
  ++streak.recompiles;
  if (std::exchange(streak.last_turn, turn) != turn) ++streak.turns;
  if (streak.warned || (streak.turns < kTurnsToWarn && streak.recompiles < kRecompilesToWarn))
    return;

  // The loop's other lines have been recompiling too, and one warning serves for all.
  for (auto& [id, other] : streaks_) other.warned = other.warned || other.recompiles > 1;
  warning_ = {site, str("The code ", site.describe(), " keeps compiling: ", streak.recompiles,
                        " times so far, the last because ", cause,
                        ". Keep that the same from step to step, pad it to a few sizes, or call "
                        "torch.tpu.mark_dynamic on the tensor whose size changes. "
                        "print(torch.tpu.report()) lists every compile.")};
  has_warning_ = true;
}

void Journal::note_refusal(Site site, const std::string& message) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(streaks_[site.id].was_refused, true)) return;
  warning_ = {site,
              str("XLA could not compile the code ", site.describe(),
                  " as one program, so it runs one op at a time, which is slower: ", message)};
  has_warning_ = true;
}

void Journal::note(Event event, Site site, const std::string& detail) {
  const std::lock_guard lock(mutex_);
  add(event, site, detail);
}

void Journal::add(Event event, Site site, const std::string& detail) {
  Entry& entry =
      entries_.try_emplace({event, site.id, site.backward}, Entry{event, site}).first->second;
  ++entry.count;
  if (detail.empty() || std::ranges::count(entry.details, detail) > 0) return;
  if (entry.details.size() == kMaxDetails) entry.details.erase(entry.details.begin());
  entry.details.push_back(detail);
}

std::vector<Journal::Entry> Journal::entries() {
  const std::lock_guard lock(mutex_);
  std::vector<Entry> all;
  all.reserve(entries_.size());
  for (const auto& [key, entry] : entries_) all.push_back(entry);
  return all;
}

std::set<Journal::Finding> Journal::findings() {
  const std::lock_guard lock(mutex_);
  return findings_;
}

void Journal::reset() {
  const std::lock_guard lock(mutex_);
  findings_.clear();
  entries_.clear();
  std::erase_if(streaks_, [](const auto& line) { return !line.second.warned; });
}

std::optional<Journal::Warning> Journal::take_warning() {
  if (!has_warning_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  has_warning_ = false;
  return std::exchange(warning_, std::nullopt);
}

}  // namespace torus::engine
