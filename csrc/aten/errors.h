#pragma once

#include "base/error.h"

namespace torus::aten {

/// Throws PyTorch's exception for the error's kind.
[[noreturn]] void raise(const Error& error);

/// Runs `body`, which calls the layers beneath, on behalf of PyTorch.
template <class Body>
decltype(auto) translating_errors(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    raise(error);
  }
}

}  // namespace torus::aten
