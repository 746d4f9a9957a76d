#pragma once

namespace torus::engine {

/// Starts noticing `fork`. A child has none of our threads, nor the plugin's, and may not call it.
void watch_for_forks();
bool in_forked_child();

}  // namespace torus::engine
