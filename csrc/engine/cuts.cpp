#include "engine/cuts.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <unordered_set>

namespace torus::engine {
namespace {

// The hash of the last kMinSegment words.
class RollingHash {
 public:
  uint64_t roll(uint64_t entering, uint64_t leaving) {
    sum_ = sum_ * kBase + entering - leaving * kOldest;
    return mix(0, sum_);
  }

 private:
  static constexpr uint64_t kBase = 0x100000001b3ULL;
  static constexpr uint64_t kOldest = [] {
    uint64_t power = 1;
    for (size_t i = 0; i < kMinSegment; ++i) power *= kBase;
    return power;
  }();

  uint64_t sum_ = 0;
};

auto merit(const Cut& cut) { return std::tuple(cut.rank, cut.name_hash, cut.detail_hash); }

}  // namespace

Cut choose_cut(std::span<const Op> ops) {
  RollingHash names;
  RollingHash details;
  Cut best;
  for (size_t i = 0; i < std::min(ops.size(), kMaxSegment); ++i) {
    const Op* leaving = i >= kMinSegment ? &ops[i - kMinSegment] : nullptr;
    const Cut cut{.length = i + 1,
                  .rank = ops[i].rank,
                  .name_hash = names.roll(ops[i].fragment->name_hash,
                                          leaving != nullptr ? leaving->fragment->name_hash : 0),
                  .detail_hash = details.roll(ops[i].detail_hash,
                                              leaving != nullptr ? leaving->detail_hash : 0)};
    if (cut.length < kMinSegment) continue;
    if (best.length == 0 || merit(cut) < merit(best)) {
      best = cut;
    } else if (merit(cut) == merit(best)) {
      best.repeats = true;
      // Without layers to fall in step with, a longer program is fewer launches and passes.
      if (cut.rank == CutRank::kOrdinary) best.length = cut.length;
    }
  }
  return best;
}

Repeats leading_repeats(std::span<const Op> ops) {
  const auto same = [](const Op& a, const Op& b) {
    return a.fragment->digest == b.fragment->digest;
  };
  const auto heavy = std::ranges::find_if(ops.first(std::min(ops.size(), kMaxSegment + 1)),
                                          [](const Op& op) { return op.fragment->heavy; });
  const size_t shortest = std::max<size_t>(kMinSegment, heavy - ops.begin() + 1);
  for (size_t length = shortest; length <= std::min(ops.size() / 2, kMaxSegment); ++length) {
    const auto end = std::ranges::mismatch(ops.subspan(length), ops, same).in1;
    if (const size_t count = (end - ops.begin()) / length; count > 1) return {length, count};
  }
  return {};
}

size_t count_within_argument_limit(std::span<const Op> ops) {
  size_t at_most = 0;
  for (const Op& op : ops) at_most += op.inputs.size() + op.writes.size() + op.scalars.size();
  if (at_most <= ir::kMaxProgramArguments) return ops.size();

  std::unordered_set<const Value*> known;
  size_t arguments = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    arguments += ops[i].scalars.size();
    ops[i].for_each_source([&](const Value& each) { arguments += known.insert(&each).second; });
    if (arguments > ir::kMaxProgramArguments) return std::max<size_t>(i, 1);
    for (const ValueRef& output : ops[i].outputs) known.insert(output.get());
  }
  return ops.size();
}

void group_into_lanes(std::span<Op> run, uint64_t first_serial) {
  // Union-find, in which a lane is known by its earliest op.
  std::vector<size_t> lane(run.size());
  std::iota(lane.begin(), lane.end(), 0);
  const auto find = [&](size_t op) {
    while (lane[op] != op) op = lane[op] = lane[lane[op]];
    return op;
  };
  for (size_t i = 0; i < run.size(); ++i) {
    run[i].for_each_source([&](const Value& source) {
      if (!source.is_queued() || source.producer < first_serial) return;
      const size_t mine = find(i);
      const size_t theirs = find(source.producer - first_serial);
      lane[std::max(mine, theirs)] = std::min(mine, theirs);
    });
  }

  std::vector<std::pair<size_t, size_t>> order(run.size());
  for (size_t i = 0; i < run.size(); ++i) order[i] = {find(i), i};
  std::ranges::sort(order);

  std::vector<Op> grouped;
  grouped.reserve(run.size());
  for (size_t i = 0; i < order.size(); ++i) {
    const bool ends_lane = i + 1 == order.size() || order[i + 1].first != order[i].first;
    grouped.push_back(std::move(run[order[i].second]));
    grouped.back().rank = ends_lane ? CutRank::kPreferred : CutRank::kLastResort;
  }
  std::ranges::move(grouped, run.begin());
}

}  // namespace torus::engine
