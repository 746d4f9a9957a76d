#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "engine/plan.h"
#include "engine/site.h"

namespace torus::engine {

/// By the user's line: the slow events, why each recompile came, and what a TPU dislikes.
/// Thread-safe.
class Journal {
 public:
  enum class Event : uint8_t { kCompile, kRead, kFallback, kPlaceholder };

  struct Entry {
    Event event = Event::kCompile;
    Site site;
    int64_t count = 0;
    /// The latest few: what changed before a recompile, or the ops that fell back.
    std::vector<std::string> details;
  };

  /// An op of a compiled program that breaks one of `ir::tpu_rules()`.
  struct Finding {
    size_t rule = 0;
    std::string op;
    uint32_t site = 0;
    bool backward = false;
    auto operator<=>(const Finding&) const = default;
  };

  struct Warning {
    Site site;
    std::string message;
  };

  static constexpr size_t kMaxDetails = 8;
  /// A line keeps compiling once it has recompiled in this many turns, or this often in all.
  static constexpr int64_t kTurnsToWarn = 16;
  static constexpr int64_t kRecompilesToWarn = 200;

  /// `plan` was not in memory.
  void note_compile(const Plan& plan, const std::vector<Site>& sites, int64_t turn);
  /// A program that could not be compiled is about to run one op at a time. Warns once a line.
  void note_refusal(Site site, const std::string& message);
  void note(Event event, Site site, const std::string& detail = {});

  std::vector<Entry> entries();
  std::set<Finding> findings();
  void reset();
  /// The warning that is due, if any. Cheap if there is none.
  std::optional<Warning> take_warning();

 private:
  struct Streak {
    int64_t last_turn = -1;
    int64_t turns = 0;
    int64_t recompiles = 0;
    bool warned = false;
    bool was_refused = false;
  };

  void add(Event event, Site site, const std::string& detail);
  void note_findings(const Plan& plan, const std::vector<Site>& sites);
  void count_recompile(Site site, int64_t turn, const std::string& cause);

  std::mutex mutex_;
  std::map<std::tuple<Event, uint32_t, bool>, Entry> entries_;
  std::set<Finding> findings_;
  /// The latest forms in which each op on each line was compiled.
  std::unordered_map<uint64_t, std::vector<ir::FragmentRef>> forms_;
  std::map<uint32_t, Streak> streaks_;
  std::optional<Warning> warning_;
  std::atomic<bool> has_warning_ = false;
};

}  // namespace torus::engine
