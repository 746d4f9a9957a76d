#include "engine/site.h"

#include <deque>
#include <mutex>

#include "base/error.h"

namespace torus::engine {
namespace {

struct Locations {
  std::mutex mutex;
  std::deque<Site::Location> by_id{{"<unknown>", 0}};
};

Locations& locations() {
  static auto& instance = *new Locations();  // Our threads may outlive static destructors.
  return instance;
}

}  // namespace

Site Site::at(Location location) {
  const std::lock_guard lock(locations().mutex);
  locations().by_id.push_back(std::move(location));
  return {.id = static_cast<uint32_t>(locations().by_id.size() - 1)};
}

const Site::Location& Site::location() const {
  const std::lock_guard lock(locations().mutex);
  return locations().by_id[id];
}

std::string Site::describe() const {
  if (id == 0) return backward ? "in the backward pass" : "at an unknown line";
  return str(backward ? "in the backward pass of " : "at ", location().file, ":", location().line);
}

}  // namespace torus::engine
