#include "engine/value.h"

#include "engine/fork.h"

namespace torus::engine {

void Value::adopt(pjrt::Buffer buffer, Ledger& ledger) {
  buffer_ = std::move(buffer);
  ledger_ = &ledger;
  ledger += type_->bytes();
}

void Value::release_buffer() {
  if (!buffer_) return;
  *ledger_ -= type_->bytes();
  if (in_forked_child()) buffer_.abandon();
  buffer_ = {};
}

}  // namespace torus::engine
