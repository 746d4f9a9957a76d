#pragma once

#include <string>

#include "pjrt/plugin.h"

namespace torus::pjrt {

/// A serialized `CompileOptionsProto` for a one-device program that runs on any device.
std::string encode_compile_options(const Options& xla_flags);

}  // namespace torus::pjrt
