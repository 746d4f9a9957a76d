#include "engine/exchange.h"

namespace torus::engine {

Exchange::Exchange(Place place, ValueRef operand, SignalRef launched, ValueRef result, Site site,
                   StrandRef owner, int64_t turn)
    : place_(place),
      operand_(std::move(operand)),
      launched_(std::move(launched)),
      result_(std::move(result)),
      site_(site),
      owner_(std::move(owner)),
      turn_(turn) {
  if (result_) result_->arrival = delivered_;
}

void Exchange::await_operand(const std::string& name) {
  if (operand_) {
    launched_->block();
    if (operand_->arrival) operand_->arrival->block();
    place_.flights.block_for_checks();
    if (const Taint taint = taint_of(*operand_); taint.stops(owner_) || !operand_->buffer()) {
      failure_ = taint.failure;
      if (failure_) throw Error(failure_->error);
    }
  }
  const int64_t bytes = result_ ? result_->type()->bytes() : 0;
  if (!place_.memory.has_room_for(bytes)) {
    throw place_.memory.shortage(bytes, place_.memory.in_use());
  }
  if (Timeline::is_on()) {
    span_ = {.kind = Timeline::Kind::kCollective,
             .name = name,
             .device = device_id(),
             .sites = {site_},
             .bytes = std::max(bytes, operand_ ? operand_->type()->bytes() : 0)};
  }
}

pjrt::Buffer Exchange::upload(const Type& type, const void* data) const {
  return place_.client.upload(place_.device, type, data);
}

ProgramRef Exchange::load(ir::FragmentRef fragment, std::string options) {
  auto [program, is_new] =
      place_.compiler.find(Plan::of(std::move(fragment), std::move(options)), {site_});
  if (is_new) place_.stats.journal.note_compile(program->plan, {site_}, turn_);
  program->executable.get();
  return program;
}

pjrt::Execution Exchange::execute(const Program& program,
                                  const std::vector<PJRT_Buffer*>& arguments, int32_t launch_id) {
  ++place_.stats.launches;
  return program.executable.get().execute(place_.device, arguments, 1, launch_id);
}

void Exchange::deliver(pjrt::Buffer result, pjrt::Event done) {
  if (result_) result_->adopt(std::move(result), place_.memory.ledger());
  let_go();
  const auto finish = [&flights = place_.flights, site = site_, span = std::move(span_),
                       owner = owner_, finished = finished_](const std::optional<Error>& error) {
    if (error) {
      flights.failures().add(owner,
                             {ErrorKind::kDistributed,
                              str("the collective ", site.describe(), " failed: ", error->what())});
    }
    if (span) Timeline::add(*span);
    finished->fire();
  };
  if (!done) return finish(std::nullopt);
  std::move(done).on_ready(finish);
}

void Exchange::fail(const Error& error, bool quietly) {
  if (quietly) failure_ = Failure::dealt_with(owner_, error);
  if (!failure_) failure_ = place_.flights.failures().add(owner_, error);
  if (result_) result_->outcome = Outcome::of({failure_, /*is_lost=*/true});
  let_go();
  finished_->fire();
}

void Exchange::let_go() {
  operand_ = nullptr;
  result_ = nullptr;
  delivered_->fire();
}

}  // namespace torus::engine
