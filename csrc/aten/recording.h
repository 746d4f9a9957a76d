#pragma once

// The last step of every op: joining the device's queue, and putting its results in their storages.

#include "aten/backend.h"
#include "aten/compiled_call.h"
#include "aten/origin.h"
#include "aten/storage.h"
#include "aten/tape.h"

namespace torus::aten {

/// Says that `op`'s newest output overwrites `old`, if that has anything to keep and can stand in.
void note_write(engine::Op& op, const engine::Hold& old);

/// See `Device::record`.
template <class Commit>
bool record(engine::Op&& op, const ops::Recipe& recipe, const Origin& origin,
            c10::DeviceIndex device, const Commit& commit) {
  op.site = origin.site;
  op.foreach_call = origin.foreach_call;
  if (const CompiledCall* compiled = CompiledCall::current()) op.region = compiled->region();
  if (Tape::Recorder* recorder = Tape::Recorder::current()) recorder->add(op, recipe, device);
  const bool recorded =
      runtime().device(device).record(std::move(op), switches().mode, origin.phase, commit);
  if (!recorded) Tape::Recorder::spoil();
  warn_of_compiles();
  return recorded;
}

/// Makes `value` that of the whole storage. It is only shared if it cannot fail, or if there is
/// nothing to lose. Otherwise an op copies it, and can leave the old value.
void overwrite(Contents& contents, engine::Hold value);

}  // namespace torus::aten
