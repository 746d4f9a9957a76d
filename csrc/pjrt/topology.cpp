#include "pjrt/topology.h"

namespace torus::pjrt {

template <>
void Owned<PJRT_TopologyDescription>::destroy(const Plugin& plugin,
                                              PJRT_TopologyDescription* object) {
  TORUS_PJRT(plugin, TopologyDescription_Destroy, .topology = object);
}

Topology::Topology(const Plugin& plugin, const std::string& name)
    : Owned(plugin, TORUS_PJRT(plugin, TopologyDescription_Create, .topology_name = name.data(),
                               .topology_name_size = name.size())
                        .topology) {}

void Topology::check(const std::string& stablehlo, const std::string& options) const {
  const PJRT_Program program = program_from(stablehlo);
  const auto compiled =
      TORUS_PJRT(plugin(), Compile, .topology = get(), .program = &program,
                 .compile_options = options.data(), .compile_options_size = options.size());
  const Owned<PJRT_Executable> unused(plugin(), compiled.executable);
}

}  // namespace torus::pjrt
