#pragma once

#include <ATen/core/Generator.h>

#include "engine/value.h"
#include "ops/call.h"

namespace torus::aten {

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

/// A stretch of a generator's sequence that no other call will get.
struct Draw {
  uint64_t seed = 0;
  uint64_t offset = 0;
  /// The offset of this turn's first draw. The distances from it are the same in every step of a
  /// loop, and so need no upload.
  uint64_t base = 0;
};

/// Takes `words` (a multiple of four) from `generator`, or from the device's default one.
Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device, uint64_t words);

inline bool is_random(const ir::Source& source) {
  return !source.literal && source.index <= ops::kRandomSeed && source.index >= ops::kRandomStep;
}

/// The program's argument for a random source with this `index`.
inline engine::Scalar random_scalar(const Draw& taken, int32_t index, DType dtype) {
  if (index == ops::kRandomSeed) return engine::Scalar::of(dtype, taken.seed);
  const uint64_t base = taken.base / 4;
  return engine::Scalar::of(dtype, index == ops::kRandomBase ? base : taken.offset / 4 - base);
}

}  // namespace torus::aten
