#include "engine/site.h"

#include <list>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "base/error.h"

namespace torus::engine {
namespace {

struct Locations {
  /// The file, the line, the function and the instruction.
  using Ids = std::map<std::tuple<std::string, uint32_t, std::string, uint32_t>, uint32_t>;
  struct Entry {
    Ids::iterator key;
    int64_t users = 0;
    std::list<uint32_t>::iterator among_released;
  };

  std::mutex mutex;
  Ids ids;
  std::vector<Entry> by_id{1};
  /// Those with no users, the oldest first. Queued ops and the report may still name them.
  std::list<uint32_t> released;
};

Locations& locations() {
  static auto& instance = *new Locations();  // Our threads may outlive static destructors.
  return instance;
}

}  // namespace

Site Site::at(Location location, uint32_t instruction) {
  auto& [mutex, ids, by_id, released] = locations();
  const std::lock_guard lock(mutex);
  const auto [key, added] = ids.try_emplace(
      {std::move(location.file), location.line, std::move(location.function), instruction});
  uint32_t& id = key->second;
  if (!added) {
    if (by_id[id].users++ == 0) released.erase(by_id[id].among_released);
  } else if (released.size() > kMaxReleased) {
    id = released.front();
    released.pop_front();
    ids.erase(by_id[id].key);
    by_id[id] = {.key = key, .users = 1};
  } else {
    id = static_cast<uint32_t>(by_id.size());
    by_id.push_back({.key = key, .users = 1});
  }
  return {.id = id};
}

void Site::release() const {
  if (id == 0) return;
  auto& [mutex, ids, by_id, released] = locations();
  const std::lock_guard lock(mutex);
  if (--by_id[id].users == 0) by_id[id].among_released = released.insert(released.end(), id);
}

Site::Location Site::location() const {
  if (id == 0) return {"<unknown>", 0};
  const std::lock_guard lock(locations().mutex);
  const auto& [file, line, function, instruction] = locations().by_id[id].key->first;
  return {file, line, function};
}

std::string Site::describe() const {
  if (id == 0) return backward ? "in the backward pass" : "at an unknown line";
  const Location where = location();
  return str(backward ? "in the backward pass of " : "at ", where.file, ":", where.line);
}

}  // namespace torus::engine
