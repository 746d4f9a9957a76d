#include "engine/scalar_pool.h"

#include <algorithm>

#include "ir/shape.h"

namespace torus::engine {

size_t ScalarPool::Hash::operator()(const Scalar& scalar) const {
  return mix(mix(static_cast<uint64_t>(scalar.dtype), scalar.bits[0]), scalar.bits[1]);
}

ScalarPool::ScalarPool(const pjrt::Client& client, PJRT_Device* device, const Compiler& compiler,
                       Stats& stats)
    : client_(client), device_(device), compiler_(compiler), stats_(stats) {}

std::vector<PJRT_Buffer*> ScalarPool::buffers_for(std::span<const Scalar> scalars) {
  if (recent_.size() > kGeneration) older_ = std::exchange(recent_, {});
  std::vector<const pjrt::Buffer*> places;
  places.reserve(scalars.size());
  std::map<DType, std::vector<Scalar>> missing;
  for (const Scalar& scalar : scalars) {
    pjrt::Buffer& buffer = recent_[scalar];
    places.push_back(&buffer);
    if (buffer) continue;
    if (auto kept = older_.extract(scalar)) buffer = std::move(kept.mapped());
    if (!buffer && std::ranges::count(missing[scalar.dtype], scalar) == 0) {
      missing[scalar.dtype].push_back(scalar);
    }
  }
  // On the host, an upload costs less than a launch.
  const size_t most = client_.is_on_host() ? 1 : kMostInOneTransfer;
  for (const auto& [dtype, numbers] : missing) {
    for (size_t at = 0; at < numbers.size(); at += most) {
      upload(std::span(numbers).subspan(at, std::min(most, numbers.size() - at)));
    }
  }
  std::vector<PJRT_Buffer*> buffers(places.size());
  std::ranges::transform(places, buffers.begin(), &pjrt::Buffer::get);
  return buffers;
}

void ScalarPool::upload(std::span<const Scalar> scalars) {
  ++stats_.uploads;
  const DType dtype = scalars[0].dtype;
  if (scalars.size() == 1) {
    recent_[scalars[0]] = client_.upload(device_, {dtype, {}}, scalars[0].bits.data());
    return;
  }
  const Type type{dtype, {kMostInOneTransfer}};
  const auto size = static_cast<size_t>(size_of(dtype));
  std::vector<std::byte> bytes(type.bytes());
  for (size_t i = 0; i < scalars.size(); ++i) {
    scalars[i].fill(std::span(bytes).subspan(i * size, size));
  }
  const pjrt::Buffer all = client_.upload(device_, type, bytes.data());
  pjrt::Execution split = splitter(type).execute(device_, std::array{all.get()}, type.elements());
  for (size_t i = 0; i < scalars.size(); ++i) recent_[scalars[i]] = std::move(split.outputs[i]);
}

const pjrt::Executable& ScalarPool::splitter(const Type& type) {
  pjrt::Executable& executable = splitters_[type.dtype];
  if (executable) return executable;
  ir::Builder builder;
  const ir::Value all = builder.parameter(type, 0);
  ir::Values each;
  for (int64_t i = 0; i < type.elements(); ++i) each.push_back(reshape(narrow(all, 0, i, 1), {}));
  return executable = compiler_.compile_now(
             Plan::of(std::make_shared<ir::Fragment>("torus::scalars", builder.finish(each))));
}

}  // namespace torus::engine
