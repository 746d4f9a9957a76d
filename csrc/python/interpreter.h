#pragma once

// What the engine needs from the running Python interpreter.

#include <memory>
#include <string>
#include <vector>

#include "engine/site.h"
#include "engine/wait.h"

namespace torus::python {

/// Frames from files under these folders are not the user's. Call with the GIL held.
void set_library_folders(std::vector<std::string> folders);

/// The innermost line on this thread that is the user's. The caller need not hold the GIL.
engine::Site calling_line();

/// Turns Ctrl-C into KeyboardInterrupt, also on autograd's thread.
std::unique_ptr<engine::InterruptWatch> watch_for_interrupt();

}  // namespace torus::python
