#pragma once

// The last step of a collective where the plugin connects its devices.

#include "collectives/meeting.h"
#include "engine/exchange.h"

namespace torus::collectives {

/// The largest and the smallest number of elements that any rank sends another in an all-to-all.
struct Chunks {
  int64_t largest = 0;
  int64_t smallest = 0;
};

/// Runs it as a StableHLO collective on `devices`, which are in the order of the replicas.
void run_on_devices(const Collective& collective, Chunks chunks, const Dims& devices,
                    Meeting& meeting, engine::Exchange& exchange);

/// Calls `execute` on all ranks in one order with their other collectives, unless one of them has
/// a `problem`.
void launch_in_order(Meeting& meeting, int64_t device, std::string_view terms,
                     const std::optional<Error>& problem,
                     const std::function<void(int32_t launch_id)>& execute);

}  // namespace torus::collectives
