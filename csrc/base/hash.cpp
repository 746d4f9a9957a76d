#include "base/hash.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace torus {

Digest Digest::of(std::string_view bytes) {
  Digest digest{mix(1, bytes.size()), mix(2, bytes.size())};
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    digest.low = mix(digest.low, word);
    digest.high = mix(std::rotl(digest.high, 23) + digest.low, ~word);
  }
  return digest;
}

std::string Digest::hex() const {
  std::string text;
  for (const uint64_t word : {high, low}) {
    for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[(word >> shift) & 15];
  }
  return text;
}

}  // namespace torus
