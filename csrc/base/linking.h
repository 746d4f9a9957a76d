#pragma once

namespace torus {

/// From now on, the calls that the loaded `library` makes to another library's function `symbol`
/// reach `replacement`. Throws if it makes none.
void redirect_calls(const char* library, const char* symbol, void* replacement);

}  // namespace torus
