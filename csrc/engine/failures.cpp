#include "engine/failures.h"

#include <algorithm>

namespace torus::engine {

FailureRef Failure::dealt_with(const StrandRef& owner, const Error& error) {
  std::shared_ptr<Episode> episode(
      new Episode{.owner = owner, .first = error, .is_reported = true, .is_closed = true});
  return std::make_shared<const Failure>(Failure{error, std::move(episode)});
}

Error Failure::told() const {
  const std::string_view earlier = episode->first.what();
  if (episode->is_reported || earlier == error.what()) return error;
  return {error.kind(), str(error.what(), "\nAn earlier op had failed too: ", earlier)};
}

FailureRef Failures::find(const StrandRef& owner) {
  std::erase_if(firsts_, [](const FailureRef& first) { return first->episode->is_over(); });
  const auto found = std::ranges::find_if(
      firsts_, [&](const FailureRef& first) { return first->episode->owner == owner; });
  return found != firsts_.end() ? *found : nullptr;
}

FailureRef Failures::add(const StrandRef& owner, Error error) {
  const std::lock_guard lock(mutex_);
  any_ever_ = true;
  if (const FailureRef first = find(owner)) {
    first->episode->is_reported = false;
    return std::make_shared<const Failure>(Failure{std::move(error), first->episode});
  }
  std::shared_ptr<Episode> episode(new Episode{owner, error});
  return firsts_.emplace_back(
      std::make_shared<const Failure>(Failure{std::move(error), std::move(episode)}));
}

FailureRef Failures::standing(const StrandRef& owner) {
  if (!any_ever()) return nullptr;
  const std::lock_guard lock(mutex_);
  return find(owner);
}

std::vector<FailureRef> Failures::unreported() {
  const std::lock_guard lock(mutex_);
  std::vector<FailureRef> found = firsts_;
  std::erase_if(found, [](const FailureRef& first) { return first->episode->is_reported.load(); });
  return found;
}

}  // namespace torus::engine
