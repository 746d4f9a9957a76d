#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace torus {

/// Folds `word` into `state`. Cuts and cache names rest on it, so it is the same in every process.
constexpr uint64_t mix(uint64_t state, uint64_t word) {
  uint64_t x = (state ^ word) * 0x9e3779b97f4a7c15ULL + word + 1;
  x ^= x >> 32;
  x *= 0xd6e8feb86659fd93ULL;
  return x ^ (x >> 29);
}

/// 128 bits that tell contents apart and reveal damage. Not proof against an attacker.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  static Digest of(std::string_view bytes);
  std::string hex() const;
  bool operator==(const Digest&) const = default;
};

}  // namespace torus
