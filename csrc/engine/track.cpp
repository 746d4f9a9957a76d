#include "engine/track.h"

#include <bit>

namespace torus::engine {
namespace {

bool takes_queued_parameter(const Op& op) {
  for (uint32_t rest = op.autograd.parameters; rest != 0; rest &= rest - 1) {
    if (op.inputs[std::countr_zero(rest)]->is_queued()) return true;
  }
  return false;
}

}  // namespace

void Track::make_way_for(Op& op, int64_t next_phase) {
  if (region != op.region) {
    flush();
    region = op.region;
  }
  if (std::exchange(phase, next_phase) != next_phase) {
    if (!is_lazy) flush();
    end_turn();
  }
  // A step's cuts, and so its last bits, must not depend on how its weights came to be.
  const bool follows_loading = has_quiet_write && op.autograd.is_on && !in_step;
  if ((follows_loading || takes_queued_parameter(op)) && !is_lazy && !region) flush();

  const bool writes = op.writes.size() > 0;
  in_step = in_step || op.autograd.is_differentiated || op.site.backward;
  has_quiet_write = has_quiet_write || op.autograd.writes_quietly;
  has_queued_check = has_queued_check || !op.fragment->checks.empty();
  op.follows =
      op.site.backward || (writes && (region || in_step) && !op.autograd.is_differentiated);
  turn_has_work = true;
  turn_has_heavy_work = turn_has_heavy_work || op.fragment->heavy;
}

void Track::flush() {
  queue.flush(/*whole=*/is_lazy);
  has_quiet_write = false;
  has_queued_check = false;
  uploaded_since_flush = 0;
}

void Track::end_turn() {
  if (std::exchange(turn_has_work, false)) ++turn;
  turn_has_heavy_work = false;
}

}  // namespace torus::engine
