#pragma once

// The first backward pass starts a thread for each device that exists, used or not. From then on
// autograd refuses to run in a forked child, which would break programs that stay on the CPU.

namespace torus::aten {

/// Before the first backward pass: sets autograd up without the device, unless that is being
/// opened.
void put_off_autograd_threads();
/// Before the device is opened: starts the threads, if they were put off.
void start_autograd_threads();

}  // namespace torus::aten
