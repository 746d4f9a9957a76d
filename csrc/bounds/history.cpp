#include "bounds/history.h"

#include <algorithm>
#include <unordered_map>

namespace torus::bounds {
namespace {

std::atomic<bool> something_has_changed = false;

}  // namespace

std::shared_ptr<History> History::of(uint64_t key) {
  constexpr size_t kMaxHistories = 1 << 15;
  static std::mutex mutex;
  static auto& all = *new std::unordered_map<uint64_t, std::shared_ptr<History>>();
  const std::lock_guard lock(mutex);
  if (all.size() >= kMaxHistories && !all.contains(key)) all.clear();
  std::shared_ptr<History>& history = all[key];
  if (!history) history = std::make_shared<History>();
  return history;
}

bool History::any_has_changed() { return something_has_changed; }

bool History::see(Place place, const Sighting& sighting) {
  const std::lock_guard lock(mutex_);
  Watch& watch = watches_[place];
  watch.may_settle = sighting.is_size && !sighting.declared;
  const bool novel = std::ranges::count(watch.values, sighting.number) == 0;
  if (novel && watch.values.size() < kManyValues) {
    watch.values.push_back(sighting.number);
    quiet_turns_ = 0;
  }
  if (watch.changes) return sighting.automatic || sighting.declared || sighting.readily;

  if (novel && sighting.turn != watch.last_novel_turn) {
    const bool soon = sighting.readily || sighting.turn - watch.last_novel_turn <= kSoon;
    watch.novel_turns = soon ? watch.novel_turns + 1 : 1;
    watch.last_novel_turn = sighting.turn;
  }
  const bool many = watch.values.size() >= kManyValues && (!sighting.of_input || watch.settled);
  const bool often = watch.novel_turns >= (sighting.readily ? 2 : kNovelTurns);
  const bool evident = (sighting.automatic || sighting.readily) && novel &&
                       (many || (!watch.settled && (often || sighting.suspected)));
  if (!evident && !(novel && sighting.declared)) return false;
  watch.changes = something_has_changed = true;
  ++version_;
  return true;
}

bool History::changes(Place place) {
  const std::lock_guard lock(mutex_);
  return watches_[place].changes;
}

void History::note_use(int64_t turn) {
  // An exchange costs much more than a load, and every op comes here.
  if (last_use_.load(std::memory_order_relaxed) == turn) return;
  if (last_use_.exchange(turn, std::memory_order_relaxed) == turn) return;
  const std::lock_guard lock(mutex_);
  if (++quiet_turns_ != kTurnsToSettle) return;
  for (auto& [place, watch] : watches_) {
    if (!watch.changes || !watch.may_settle || watch.values.size() > kFewValues) continue;
    watch.changes = false;
    watch.settled = true;
    ++version_;
  }
}

}  // namespace torus::bounds
