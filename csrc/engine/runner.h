#pragma once

#include "engine/flights.h"
#include "engine/memory.h"
#include "engine/scalar_pool.h"
#include "engine/segment.h"

namespace torus::engine {

/// One run of a program, or with none, a marker.
struct Launch {
  Launch() = default;
  Launch(ProgramRef program, Bindings bindings);

  Ticket ticket = 0;
  ProgramRef program;
  Bindings bindings;
  /// What it takes besides its inputs and its temporaries.
  int64_t bytes = 0;
  std::shared_ptr<Timestamp> reached;
};

/// Carries out launches on the launcher's thread, and saves what it can of those that fail.
class Runner {
 public:
  /// Up to this much of what a program overwrites is kept through its first run.
  static constexpr int64_t kMaxSparedBytes = int64_t{64} << 20;

  Runner(const pjrt::Client& client, PJRT_Device* device, Compiler& compiler, Memory& memory,
         Flights& flights, Stats& stats)
      : client_(client),
        device_(device),
        compiler_(compiler),
        memory_(memory),
        flights_(flights),
        stats_(stats),
        scalars_(client, device, compiler, stats) {}

  void run(Launch& launch);
  /// From any thread. Nothing more is retried.
  void stop() { is_stopping_ = true; }
  bool is_stopping() const { return is_stopping_; }

 private:
  /// The failure that is known to stop any of the steps, or null.
  FailureRef inherited_by(const Bindings& bindings);
  void run_step_by_step(Launch& launch);
  void run_part(Segment part, Ticket ticket);
  void run_jointly(Launch& launch, FailureRef inherited);
  /// Waits for the compiler and for room. Throws if the program cannot be run.
  void make_ready(const Launch& launch);
  /// If it throws, the inputs are as they were.
  void execute(Launch& launch, int32_t launch_id);
  std::vector<int64_t> inputs_to_spare(const Launch& launch) const;
  std::vector<PJRT_Buffer*> arguments_of(const Bindings& bindings);

  /// Gives up on a program: its writes leave what was there, and its other outputs are lost.
  void abandon(const Plan& plan, const Bindings& bindings, const FailureRef& failure);
  Taint restore(Value& output, Value& old, bool is_donated, const FailureRef& failure, Site site);

  const pjrt::Client& client_;
  PJRT_Device* device_;
  Compiler& compiler_;
  Memory& memory_;
  Flights& flights_;
  Stats& stats_;
  ScalarPool scalars_;
  std::atomic<bool> is_stopping_ = false;
};

}  // namespace torus::engine
