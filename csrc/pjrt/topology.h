#pragma once

#include <string>

#include "pjrt/executable.h"

namespace torus::pjrt {

template <>
void Owned<PJRT_TopologyDescription>::destroy(const Plugin& plugin,
                                              PJRT_TopologyDescription* object);

/// Hardware that a plugin can compile for without having it, such as `v6e:2x2`.
class Topology : public Owned<PJRT_TopologyDescription> {
 public:
  Topology(const Plugin& plugin, const std::string& name);

  /// Compiles `stablehlo`, and throws the compiler's error if it refuses.
  void check(const std::string& stablehlo, const std::string& options) const;
};

}  // namespace torus::pjrt
