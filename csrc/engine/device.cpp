#include "engine/device.h"

#include "engine/ahead.h"
#include "engine/wait.h"

namespace torus::engine {
namespace {

/// Needs the device's mutex.
void cut_if_queued(const Value& value) {
  if (value.is_queued()) value.track->flush();
}

}  // namespace

Device::Device(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler, Stats& stats)
    : client_(client),
      device_(device),
      kind_(client.kind_of(device)),
      id_(client.id_of(device)),
      compiler_(compiler),
      stats_(stats),
      memory_(client, device),
      launcher_(client, device, compiler, memory_, flights_, stats) {}

Track& Device::track_of(const StrandRef& strand) {
  while (tracks_.size() <= strand->slot()) {
    tracks_.push_back(std::make_unique<Track>(
        [this](Track& track, Segment segment) { submit(track, std::move(segment)); }));
    if (tracks_.size() <= first_tracks_.size())
      first_tracks_[tracks_.size() - 1] = tracks_.back().get();
  }
  Track& track = *tracks_[strand->slot()];
  if (track.strand != strand) {
    track.flush();
    track.end_turn();
    track.in_step = false;
    track.interrupts_seen = InterruptWatch::count;
    track.strand = strand;
  }
  return track;
}

void Device::push(Track& track, Op&& op, Mode mode, int64_t phase) {
  const uint32_t interrupts = InterruptWatch::count;
  if (std::exchange(track.interrupts_seen, interrupts) != interrupts) {
    track.flush();
    launcher_.let_overtake();
  }
  op.for_each_source([&](const Value& source) {
    if (source.track != &track) cut_if_queued(source);
  });
  track.is_lazy = mode == Mode::kLazy;
  track.make_way_for(op, phase);
  for (const ValueRef& output : op.outputs) output->track = &track;
  track.queue.push(std::move(op));
  if (mode == Mode::kDebug || (mode == Mode::kStrict && !track.region)) {
    track.flush();
  } else if (!track.region && !track.is_lazy) {
    track.queue.advance();
  }
}

void Device::submit(Track& track, Segment segment) {
  const bool has_checks = !segment.bindings.checked.empty();
  segment.bindings.owner = track.strand;
  const auto [ticket, has_run] = launcher_.submit(std::move(segment), track.turn);
  track.last_launch = std::max(track.last_launch, ticket);
  if (has_checks) last_check_ = ticket;
  if (has_checks || !has_run) track.last_risk = std::max(track.last_risk, ticket);
}

int64_t Device::turn() {
  const StrandRef& strand = Strand::current();
  if (strand->slot() < first_tracks_.size()) {
    if (const Track* track = first_tracks_[strand->slot()]) return track->turn;
  }
  const std::lock_guard lock(mutex_);
  return track_of(strand).turn;
}

void Device::note_new_data() {
  if (uploads_ahead()) return;
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  Track& track = track_of(strand);
  if (track.turn_has_heavy_work) track.end_turn();  // Loading a model has uploads, but no products.
}

// Uploads are the one thing that takes memory as soon as it is recorded.
void Device::make_room_for_upload(int64_t bytes) {
  if (uploads_ahead() && memory_.has_room_for(bytes)) return;
  Ticket older_work = 0;
  const StrandRef& strand = Strand::current();
  {
    const std::lock_guard lock(mutex_);
    Track& track = track_of(strand);
    if (track.uploaded_since_flush > kMaxUploadBytes) track.flush();
    track.uploaded_since_flush = (track.queue.empty() ? 0 : track.uploaded_since_flush) + bytes;
    uploaded_since_mark_ += bytes;
    if (uploaded_since_mark_ > kMaxUploadBytes) {
      older_work = std::exchange(upload_mark_, launcher_.last_ticket());
      uploaded_since_mark_ = 0;
    }
  }
  flights_.wait(older_work);
  if (memory_.has_room_for(bytes)) return;
  flights_.wait(flush());
  if (!memory_.has_room_for(bytes)) throw memory_.shortage(bytes, memory_.in_use());
}

Hold Device::upload(TypeRef type, const void* data, bounds::ShapeRef padding, Site site) {
  make_room_for_upload(type->bytes());
  Hold value(std::make_shared<Value>(std::move(type), std::move(padding)));
  if (compiler_.is_dry_run()) {
    dry_run().upload(value.ref(), data, site);
    return value;
  }
  const Timestamp start = Timeline::Clock::now();
  value->adopt(client_.upload(device_, *value->type(), data), memory_.ledger());
  ++stats_.uploads;
  note_transfer(Timeline::Kind::kUpload, *value.ref(), site, start);
  return value;
}

void Device::note_transfer(Timeline::Kind kind, const Value& value, Site site,
                           Timestamp start) const {
  if (!Timeline::is_on()) return;
  Timeline::add({.kind = kind,
                 .device = id_,
                 .sites = {site},
                 .bytes = value.type()->bytes(),
                 .start = start});
}

void Device::read(const Hold& value, std::span<std::byte> destination, Site site) {
  ++stats_.host_reads;
  flush();
  fetch(value, destination, site);
}

// Later work goes on meanwhile: reading a loss does not wait for the optimizer.
void Device::fetch(const Hold& value, std::span<std::byte> destination, Site site) {
  std::unique_lock lock(mutex_);
  cut_if_queued(*value.ref());
  lock.unlock();
  if (value->arrival) value->arrival->wait();
  const std::shared_ptr<EarlyCopy> early = start_early_copy(*value.ref());
  flights_.wait(value->ticket);
  const Taint taint = taint_of(*value.ref());
  if (taint.raises_for(Strand::current())) raise(taint);
  if (const auto& fill = value->fill() ? value->fill() : taint.fill) return fill->fill(destination);
  if (compiler_.is_dry_run()) return dry_run().read(*value.ref(), destination);
  const Timestamp start = Timeline::Clock::now();
  if (early) {
    early->finish(destination);
  } else {
    value->buffer().read(value->type()->dims.size(), destination);
  }
  note_transfer(Timeline::Kind::kDownload, *value.ref(), site, start);
}

std::shared_ptr<EarlyCopy> Device::start_early_copy(const Value& value) {
  if (client_.is_on_host() || value.type()->bytes() > EarlyCopy::kMaxBytes) return nullptr;
  flights_.wait_until_launched(value.ticket);
  // A later launch may be giving a buffer to a value whose write has failed.
  if (taint_of(value).failure || !value.buffer()) return nullptr;
  return EarlyCopy::start(value.buffer(), *value.type());
}

bool Device::is_queued(const Hold& value) {
  const std::lock_guard lock(mutex_);
  return value->is_queued();
}

bool Device::is_sound(const Hold& value) {
  std::unique_lock lock(mutex_);
  if (value->is_queued()) return false;
  const Ticket ticket = value->ticket;
  lock.unlock();
  if (ticket == 0) return true;
  flights_.wait_for_checks(ticket);
  return !taint_of(*value.ref()).failure;
}

bool Device::is_lost(const Hold& value) {
  if (!value || !flights_.failures().any_ever()) return false;
  const std::lock_guard lock(mutex_);
  const bool has_ended = value->arrival
                             ? value->arrival->fired()
                             : !value->is_queued() && flights_.is_complete(value->ticket);
  return has_ended && taint_of(*value.ref()).is_lost;
}

std::shared_ptr<Exchange> Device::begin_exchange(const Hold& operand, ValueRef result, Site site) {
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  Track& track = track_of(strand);
  track.flush();
  if (operand) cut_if_queued(*operand.ref());
  auto exchange = std::make_shared<Exchange>(
      Exchange::Place{client_, device_, compiler_, memory_, flights_, stats_}, operand.ref(),
      operand ? launcher_.signal_when_launched(operand->ticket) : nullptr, std::move(result), site,
      strand, track.turn);
  if (operand) {
    std::erase_if(operand->borrowers, [](const SignalRef& signal) { return signal->fired(); });
    operand->borrowers.push_back(exchange->delivered());
  }
  std::erase_if(exchanges_, [](const OpenExchange& open) { return open.finished->fired(); });
  exchanges_.push_back({exchange->finished(), bool(operand)});
  return exchange;
}

void Device::list_exchange(Plan plan, ValueRef operand, ValueRef result, Site site) {
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  Track& track = track_of(strand);
  track.flush();
  if (operand) cut_if_queued(*operand);
  Bindings bindings{.inputs = {std::move(operand)}, .sites = {site}};
  if (result) bindings.outputs.push_back(std::move(result));
  submit(track, {std::move(plan), std::move(bindings)});
}

std::vector<SignalRef> Device::open_exchanges(bool with_receives) {
  std::vector<SignalRef> open;
  for (const auto& [finished, has_operand] : exchanges_) {
    if (!finished->fired() && (has_operand || with_receives)) open.push_back(finished);
  }
  return open;
}

void Device::change_lockstep(int change) {
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  track_of(strand).flush();
  lockstep_depth_ += change;
}

Ticket Device::flush(const StrandRef& strand) {
  const std::lock_guard lock(mutex_);
  Track& track = track_of(strand);
  track.flush();
  track.end_turn();
  return launcher_.last_ticket();
}

void Device::end_region(const RegionRef& region) {
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  if (Track& track = track_of(strand); track.region == region) track.flush();
}

Ticket Device::mark(std::shared_ptr<Timestamp> reached) {
  const StrandRef& strand = Strand::current();
  const std::lock_guard lock(mutex_);
  track_of(strand).flush();
  launcher_.submit_marker(std::move(reached), open_exchanges(/*with_receives=*/false));
  return launcher_.last_ticket();
}

void Device::raise(const Taint& taint) {
  Episode& episode = *taint.failure->episode;
  const StrandRef& strand = Strand::current();
  const bool is_own = episode.owner == strand;
  // Whatever was recorded before the exception is left undone, however far it had got.
  if (is_own && !episode.is_closed) flights_.wait(flush());
  const Error error = taint.failure->told();
  episode.is_reported = true;
  if (!episode.is_closed) {
    const std::lock_guard lock(mutex_);
    Track& track = *tracks_[episode.owner->slot()];
    // A thread that has handed a result on need not hear of it too, unless it is training.
    const bool is_training = track.strand == episode.owner && track.in_step;
    episode.is_closed = is_own || (taint.is_lost && !is_training);
    if (is_own) track.in_step = false;
  }
  throw Error(error);
}

void Device::raise_standing() {
  if (FailureRef failure = flights_.failures().standing(Strand::current())) {
    raise({std::move(failure)});
  }
}

void Device::wait(Ticket ticket) {
  flights_.wait(ticket);
  raise_standing();
}

void Device::synchronize() {
  const StrandRef& strand = Strand::current();
  const auto answers_for = [&](const StrandRef& other) {
    return strand->is_main() || other->has_ended();
  };
  std::unique_lock lock(mutex_);
  track_of(strand).in_step = false;
  for (const auto& track : tracks_) {
    // Nothing else in a running thread's queue can be seen before it is read.
    const bool is_due = track->strand && (track->has_queued_check || track->strand->has_ended());
    if (is_due && answers_for(track->strand)) track->flush();
  }
  const std::vector<SignalRef> open = open_exchanges(/*with_receives=*/true);
  lock.unlock();
  const Ticket ticket = flush();
  for (const SignalRef& finished : open) finished->wait();
  wait(ticket);
  for (FailureRef& failure : flights_.failures().unreported()) {
    if (answers_for(failure->episode->owner)) raise({std::move(failure)});
  }
}

void Device::confirm() {
  const StrandRef& strand = Strand::current();
  std::unique_lock lock(mutex_);
  Track& track = track_of(strand);
  track.flush();
  const Ticket ticket = launcher_.might_run_out() ? track.last_launch : track.last_risk;
  lock.unlock();
  flights_.wait_for_checks(ticket);
  raise_standing();
  lock.lock();
  track.in_step = false;
}

std::vector<Error> Device::unreported_errors() {
  std::unique_lock lock(mutex_);
  for (const auto& track : tracks_) {
    if (track->has_queued_check) track->flush();
  }
  const Ticket ticket = last_check_;
  lock.unlock();
  flights_.wait_for_checks(ticket);
  std::vector<Error> errors;
  for (const FailureRef& failure : flights_.failures().unreported()) {
    errors.push_back(failure->error);
  }
  return errors;
}

bool Device::stop(std::chrono::milliseconds patience) {
  if (!launcher_.stop(patience) || !flights_.drain(patience)) return false;
  const std::lock_guard lock(mutex_);
  return open_exchanges(/*with_receives=*/true).empty();
}

}  // namespace torus::engine
