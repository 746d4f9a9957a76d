#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/hash.h"

namespace torus::engine {

/// What an op brings along if it is a collective inside a program, which every rank must run.
struct Joint {
  using Execute = std::function<void(int32_t launch_id)>;

  /// Encoded compile options that name the ranks' devices.
  std::string options;
  /// Calls `execute` once all ranks have come with the same `program` and with no `problem`.
  /// Otherwise it throws, on all of them.
  std::function<void(Digest program, const std::optional<Error>& problem, const Execute& execute)>
      launch;
  /// The same collective, as it is issued once more.
  std::function<std::shared_ptr<const Joint>()> again;
};

}  // namespace torus::engine
