#include "engine/queue.h"

namespace torus::engine {

void Queue::push(Op&& op) {
  const bool in_run = op.foreach_call != 0;
  const bool new_call = run_length_ == 0 || ops_.back().foreach_call != op.foreach_call;
  if (!in_run || (new_call && run_calls_ == kMaxForeachCalls)) close_foreach_run();
  if (in_run) {
    ++run_length_;
    run_calls_ += new_call ? 1 : 0;
  }

  ++serial_;
  op.rank = op.fragment->heavy ? CutRank::kPreferred : CutRank::kOrdinary;
  op.detail_hash = op.fragment->digest.low;
  // Within a run, the distance to a producer is only the length of the list.
  if (!in_run) {
    for (const Hold& input : op.inputs) {
      const bool near = input->is_queued() && serial_ - input->producer < kMinSegment;
      op.detail_hash = mix(op.detail_hash, near ? serial_ - input->producer : 0);
    }
  }
  for (const ValueRef& output : op.outputs) output->producer = serial_;
  ops_.push_back(std::move(op));
}

void Queue::advance() {
  while (waiting().size() - run_length_ > kMaxSegment + kLaunchDelay) {
    last_cut_ = choose_cut(waiting());
    // A queue that is already in step with a repeating layer stays so, as it would in `flush`.
    const Repeats repeats = leading_repeats(waiting());
    cut(repeats.count > 0 ? repeats.length : last_cut_.length);
  }
}

void Queue::flush(bool whole) {
  close_foreach_run();
  const Region* region = empty() ? nullptr : waiting()[0].region.get();
  if (whole || (region != nullptr && region->is_whole)) return cut(waiting().size());
  advance();
  // What is left would fit one program, but layers that repeat in it should still compile once.
  while (waiting().size() > 2 * kMinSegment) {
    if (const auto [length, count] = leading_repeats(waiting()); count > 0) {
      for (size_t i = 0; i < count; ++i) cut(length);
      continue;
    }
    const Cut next = choose_cut(waiting());
    const bool repeats = next.repeats || (next.name_hash == last_cut_.name_hash &&
                                          next.detail_hash == last_cut_.detail_hash);
    // An optimizer that fits one program is small, and launches would cost it more than compiles.
    const bool small_optimizer =
        last_cut_.length == 0 && waiting()[next.length - 1].foreach_call != 0;
    if (next.rank != CutRank::kPreferred || !repeats || small_optimizer) break;
    last_cut_ = next;
    cut(next.length);
  }
  cut(waiting().size());
  last_cut_ = {};
}

void Queue::close_foreach_run() {
  if (run_length_ > 1)
    group_into_lanes(std::span(ops_).last(run_length_), serial_ - run_length_ + 1);
  run_length_ = 0;
  run_calls_ = 0;
}

void Queue::cut(size_t length) {
  while (length > 0) {
    const size_t part = count_within_argument_limit(waiting().first(length));
    Segment segment = seal(std::span(ops_).subspan(sealed_, part));
    sealed_ += part;
    length -= part;
    if (sealed_ >= 4 * waiting().size()) {
      ops_.erase(ops_.begin(), ops_.begin() + static_cast<ptrdiff_t>(std::exchange(sealed_, 0)));
    }
    if (!segment.plan.steps.empty()) sink_(std::move(segment));
  }
}

}  // namespace torus::engine
