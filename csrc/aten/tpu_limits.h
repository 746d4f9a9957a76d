#pragma once

// What becomes of an op whose program a TPU refuses, or may refuse.

#include "aten/signature.h"

namespace torus::aten {

/// False if the device is a TPU, and the op is to fall back. Warns of a program that any TPU would
/// refuse, whatever the device.
bool stays_on_device(const ir::Fragment& fragment, const Signature& signature);

/// On a TPU, sends each storage of doubles that one of `tensors` sees as another dtype through the
/// host, as a counted fallback, and brings its bytes back in that dtype. Returns whether it did.
bool retype_doubles_on_host(c10::ArrayRef<const at::Tensor*> tensors);

}  // namespace torus::aten
