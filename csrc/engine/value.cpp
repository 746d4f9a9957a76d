#include "engine/value.h"

#include "engine/dry_run.h"
#include "engine/fork.h"

namespace torus::engine {

void Scalar::fill(std::span<std::byte> bytes) const {
  const auto size = static_cast<size_t>(size_of(dtype));
  for (size_t at = 0; at < bytes.size(); at += size) std::memcpy(&bytes[at], bits.data(), size);
}

void Value::adopt(pjrt::Buffer buffer, Ledger& ledger) {
  buffer_ = std::move(buffer);
  charge(buffer_.bytes_on_device().value_or(type_->bytes()), ledger);
}

void Value::charge(int64_t bytes, Ledger& ledger) {
  ledger_ = &ledger;
  ledger += charged_ = bytes;
}

pjrt::Buffer Value::release_buffer() {
  if (ledger_ == nullptr) return {};
  *std::exchange(ledger_, nullptr) -= charged_;
  if (life) life->end(role);
  if (in_forked_child()) buffer_.abandon();
  return std::move(buffer_);
}

}  // namespace torus::engine
