#include "engine/early_copy.h"

#include <algorithm>

namespace torus::engine {

std::shared_ptr<EarlyCopy> EarlyCopy::start(const pjrt::Buffer& buffer, const Type& type) {
  auto copy = std::make_shared<EarlyCopy>();
  copy->bytes_.resize(type.bytes());
  const auto arrive = [copy](std::optional<Error> error) {
    copy->error_ = std::move(error);
    copy->arrived_.fire();
  };
  try {
    buffer.copy_to_host(type.dims.size(), copy->bytes_).on_ready(arrive);
  } catch (const Error& error) {
    arrive(error);
  }
  return copy;
}

void EarlyCopy::finish(std::span<std::byte> destination) {
  linger([&] { return arrived_.fired(); });
  arrived_.wait();
  if (error_) throw Error(*error_);
  std::copy_n(bytes_.begin(), std::min(bytes_.size(), destination.size()), destination.begin());
}

}  // namespace torus::engine
