#include "engine/runner.h"

#include <algorithm>

#include "engine/audit.h"
#include "engine/retry.h"
#include "ir/guard.h"

namespace torus::engine {
namespace {

/// The input that `slot` is the result of writing over, once or several times.
std::optional<int32_t> overwritten_input(const Plan& plan, int32_t slot) {
  while (slot >= 0) {
    const auto write = std::ranges::lower_bound(plan.writes, slot, {}, &Plan::Write::result);
    if (write == plan.writes.end() || write->result != slot) return std::nullopt;
    slot = write->old;
  }
  return ~slot;
}

void share_outcome(const std::vector<ValueRef>& outputs, const std::shared_ptr<Outcome>& outcome) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]->outcome = outcome;
    outputs[i]->place_in_outcome = i;
  }
}

/// The compiler's error, if it has one.
std::optional<Error> refusal_of(const Program& program) {
  try {
    program.executable.get();
  } catch (const std::exception& exception) {
    return as_error(exception);
  }
  return std::nullopt;
}

}  // namespace

Launch::Launch(ProgramRef to_run, Bindings data)
    : program(std::move(to_run)), bindings(std::move(data)) {
  for (const ValueRef& output : bindings.outputs) bytes += output->type()->bytes();
  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    if (program->plan.inputs[i].is_donated()) bytes -= bindings.inputs[i]->type()->bytes();
  }
}

void Runner::run(Launch& launch) {
  for (const SignalRef& exchange : launch.bindings.awaited) exchange->block();
  if (!launch.program) {
    return flights_.add(
        std::make_unique<Flight>(Flight{.ticket = launch.ticket, .reached = launch.reached}), {});
  }
  const Plan& plan = launch.program->plan;
  // Results can be declared lost afterwards, but a write cannot be taken back, nor what is sent.
  if (!plan.writes.empty() || launch.bindings.joint) flights_.block_for_checks();
  FailureRef failure = inherited_by(launch.bindings);
  if (launch.bindings.joint) return run_jointly(launch, failure);

  std::optional<Error> cause;
  try {
    if (!failure) {
      make_ready(launch);
      return execute(launch, 0);
    }
  } catch (const std::exception& exception) {
    cause = as_error(exception);
  }
  if (is_stopping_) return;
  if (plan.steps.size() > 1) {
    if (cause) ++stats_.retries;
    if (const auto refusal = cause ? refusal_of(*launch.program) : std::nullopt) {
      stats_.journal.note_refusal(launch.bindings.sites[costliest_of(plan.steps)],
                                  blame(*refusal, plan, launch.bindings.sites).what());
    }
    return run_step_by_step(launch);
  }

  flights_.drain();  // Errors come in the program's order.
  if (!failure) failure = inherited_by(launch.bindings);
  if (cause && !failure) {
    failure =
        flights_.failures().add(launch.bindings.owner, blame(*cause, plan, launch.bindings.sites));
  }
  abandon(plan, launch.bindings, failure);
}

FailureRef Runner::inherited_by(const Bindings& bindings) {
  for (const ValueRef& input : bindings.inputs) {
    if (Taint taint = taint_of(*input); taint.stops(bindings.owner))
      return std::move(taint.failure);
  }
  return bindings.any_follows() ? flights_.failures().standing(bindings.owner) : nullptr;
}

// The other ranks are told of a problem, since they would wait for this one. Nothing is retried.
void Runner::run_jointly(Launch& launch, FailureRef inherited) {
  const Plan& plan = launch.program->plan;
  std::optional<Error> problem = inherited ? std::optional(inherited->error) : std::nullopt;
  try {
    if (!problem) make_ready(launch);
  } catch (const std::exception& exception) {
    problem = blame(as_error(exception), plan, launch.bindings.sites);
  }
  try {
    launch.bindings.joint->launch(plan.digest(), problem,
                                  [&](int32_t launch_id) { execute(launch, launch_id); });
  } catch (const std::exception& exception) {
    flights_.drain();
    if (!inherited) inherited = flights_.failures().add(launch.bindings.owner, as_error(exception));
    abandon(plan, launch.bindings, inherited);
  }
}

// Finds the op that is at fault, and saves every result that does not depend on it.
void Runner::run_step_by_step(Launch& launch) {
  std::deque<Segment> parts = split_into_steps(launch.program->plan, launch.bindings);
  launch.bindings = {};
  for (Segment& part : parts) {
    if (!is_stopping_) run_part(std::move(part), launch.ticket);
  }
}

void Runner::run_part(Segment part, Ticket ticket) {
  flights_.drain();  // Work in flight may hold the memory that was missing.
  if (const FailureRef failure = inherited_by(part.bindings)) {
    return abandon(part.plan, part.bindings, failure);
  }
  ProgramRef program = compiler_.find(std::move(part.plan), part.bindings.sites).program;
  Launch single(std::move(program), std::move(part.bindings));
  single.ticket = ticket;
  run(single);
}

void Runner::make_ready(const Launch& launch) {
  launch.program->executable.get();
  flights_.wait_for_room();
  const auto reserve = [&](int64_t bytes) {
    if (bytes > 0 && !memory_.has_room_for(bytes)) throw memory_.shortage(bytes, memory_.in_use());
  };
  for (const ValueRef& input : launch.bindings.inputs) {
    if (input->fill() || input->buffer()) continue;
    // A write to a fill has failed, and it has had no need of a buffer until now.
    const Type& type = *input->type();
    reserve(type.bytes());
    std::vector<std::byte> bytes(type.bytes());
    taint_of(*input).fill.value_or(Scalar{type.dtype}).fill(bytes);
    input->adopt(client_.upload(device_, type, bytes.data()), memory_.ledger());
  }
  reserve(launch.bytes);
}

std::vector<int64_t> Runner::inputs_to_spare(const Launch& launch) const {
  const Plan& plan = launch.program->plan;
  std::vector<int64_t> donated;
  int64_t bytes = 0;
  for (int64_t i = 0; i < std::ssize(plan.inputs); ++i) {
    if (!plan.inputs[i].is_donated()) continue;
    donated.push_back(i);
    bytes += launch.bindings.inputs[i]->type()->bytes();
  }
  return bytes <= kMaxSparedBytes ? donated : std::vector<int64_t>();
}

void Runner::execute(Launch& launch, int32_t launch_id) {
  const Plan& plan = launch.program->plan;
  const pjrt::Executable& executable = launch.program->executable.get();
  Bindings& bindings = launch.bindings;

  const std::vector<PJRT_Buffer*> arguments = arguments_of(bindings);
  std::vector<Flight::Source> sources;
  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    const Value& input = *bindings.inputs[i];
    if (input.outcome && !input.outcome->is_known_sound()) {
      sources.push_back({i, input.outcome, input.place_in_outcome});
    }
  }

  if (Audit* audit = compiler_.audit(); audit != nullptr && !*launch.program->has_run) {
    audit->check({client_, device_, compiler_}, *launch.program, bindings, arguments);
  }

  const Timestamp launched = std::chrono::steady_clock::now();
  std::unique_ptr<Timeline::Span> span;
  if (Timeline::is_on()) {
    span = std::make_unique<Timeline::Span>(
        Timeline::Span{Timeline::Kind::kProgram, launch.program->name, client_.id_of(device_),
                       bindings.sites, plan.steps});
  }
  // A program whose temporaries do not fit fails only once it has begun. So its first run is waited
  // for, and keeps its inputs.
  const bool is_trial = !*launch.program->has_run && !bindings.joint;
  const std::vector<int64_t> spared = is_trial ? inputs_to_spare(launch) : std::vector<int64_t>();
  const int64_t checked_steps = plan.checked_steps();
  pjrt::Execution execution = executable.execute(
      device_, arguments, bindings.outputs.size() + (checked_steps > 0 ? 1 : 0), launch_id, spared);
  ++stats_.launches;
  if (is_trial &&
      (!spared.empty() || std::ranges::none_of(plan.inputs, &Plan::Input::is_donated))) {
    execution.done.wait();
  }
  *launch.program->has_run = true;

  auto flight = std::make_unique<Flight>(Flight{.ticket = launch.ticket,
                                                .program = launch.program,
                                                .sites = std::move(bindings.sites),
                                                .follows = std::move(bindings.follows),
                                                .checked = std::move(bindings.checked),
                                                .owner = bindings.owner,
                                                .sources = std::move(sources),
                                                .outcome = std::make_shared<Outcome>(),
                                                .bytes = launch.bytes,
                                                .launched = launched,
                                                .span = std::move(span)});
  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    if (plan.inputs[i].is_donated()) bindings.inputs[i]->release_buffer();
  }
  for (size_t i = 0; i < bindings.outputs.size(); ++i) {
    bindings.outputs[i]->adopt(std::move(execution.outputs[i]), memory_.ledger());
  }
  share_outcome(bindings.outputs, flight->outcome);

  std::vector<pjrt::Event> events;
  events.push_back(std::move(execution.done));
  if (checked_steps > 0) {
    flight->statuses.resize(2 * checked_steps);
    try {
      events.push_back(execution.outputs.back().copy_to_host(
          1, std::as_writable_bytes(std::span(flight->statuses))));
    } catch (const Error& error) {
      flight->device_error = error;  // Too late to run again: inputs have been donated.
    }
  }
  flights_.add(std::move(flight), std::move(events));
}

std::vector<PJRT_Buffer*> Runner::arguments_of(const Bindings& bindings) {
  std::vector<Scalar> numbers;
  for (const ValueRef& input : bindings.inputs) {
    if (const std::optional<Scalar>& fill = input->fill()) numbers.push_back(*fill);
  }
  numbers.insert(numbers.end(), bindings.scalars.begin(), bindings.scalars.end());
  const std::vector<PJRT_Buffer*> uploaded = scalars_.buffers_for(numbers);

  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(bindings.inputs.size() + bindings.scalars.size());
  auto next = uploaded.begin();
  for (const ValueRef& input : bindings.inputs) {
    arguments.push_back(input->fill() ? *next++ : input->buffer().get());
  }
  arguments.insert(arguments.end(), next, uploaded.end());
  return arguments;
}

void Runner::abandon(const Plan& plan, const Bindings& bindings, const FailureRef& failure) {
  std::vector<Taint> taints(plan.outputs.size(), {failure, /*is_lost=*/true});
  // Last come those that take the old buffer, which others may want to copy.
  for (const bool donated : {false, true}) {
    for (int32_t i = 0; i < std::ssize(plan.outputs); ++i) {
      const std::optional<int32_t> input = overwritten_input(plan, plan.outputs[i]);
      if (!input || (plan.inputs[*input].donated_to == i) != donated) continue;
      taints[i] = restore(*bindings.outputs[i], *bindings.inputs[*input], donated, failure,
                          bindings.sites.back());
    }
  }
  const auto outcome = std::make_shared<Outcome>();
  outcome->settle(std::move(taints));
  share_outcome(bindings.outputs, outcome);
}

Taint Runner::restore(Value& output, Value& old, bool is_donated, const FailureRef& failure,
                      Site site) {
  Taint before = taint_of(old);
  if (before.is_lost) return before;
  if (!old.buffer()) return {failure, /*is_lost=*/false, old.fill() ? old.fill() : before.fill};
  if (is_donated) {
    output.adopt(old.release_buffer(), memory_.ledger());
    return {failure};
  }
  // Another tensor shares the old value. The limit of memory gives way, since the alternative is
  // to lose this one.
  try {
    const Plan copy = Plan::of(ir::copy_fragment(*old.type(), output.type()->dims));
    const std::array arguments{old.buffer().get()};
    pjrt::Execution execution =
        compiler_.find(copy, {site}).program->executable.get().execute(device_, arguments, 1);
    execution.done.wait();
    output.adopt(std::move(execution.outputs[0]), memory_.ledger());
  } catch (const std::exception&) {
    return {failure, /*is_lost=*/true};
  }
  return {failure};
}

}  // namespace torus::engine
