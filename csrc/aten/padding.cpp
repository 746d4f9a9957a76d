#include "aten/padding.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <deque>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/dtypes.h"
#include "aten/origin.h"
#include "aten/storage.h"
#include "aten/tape.h"
#include "engine/ahead.h"
#include "ops/strides.h"

namespace torus::aten {
namespace {

using bounds::Shape;

/// A larger value is not sent through the host to be padded.
constexpr int64_t kMaxRoundTripBytes = int64_t{64} << 20;

struct Watched {
  std::shared_ptr<bounds::History> history;
  bounds::History::Place place;
};

struct Known {
  std::mutex mutex;
  /// By the key of an upload, and then by axis.
  std::unordered_map<uint64_t, std::map<int64_t, Watched>> uploads;
  /// By `learner`, with the turn of each, the newest first.
  std::map<uint64_t, std::deque<std::pair<bounds::Hint, int64_t>>> hints;
};

Known& known() {
  static auto& instance = *new Known();
  return instance;
}

/// Each thread learns for itself on each device.
uint64_t learner(c10::DeviceIndex device) {
  return uint64_t{engine::Strand::current()->slot()} << 8 | static_cast<uint8_t>(device);
}

void remember(bounds::Hint hint, c10::DeviceIndex device) {
  constexpr size_t kMaxHints = 4;
  const int64_t turn = runtime().device(device).turn();
  const std::lock_guard lock(known().mutex);
  auto& hints = known().hints[learner(device)];
  std::erase_if(hints, [&](const auto& entry) { return entry.first.size == hint.size; });
  hints.emplace_front(hint, turn);
  if (hints.size() > kMaxHints) hints.pop_back();
}

bounds::Axis padded_axis(int64_t size, int64_t room) { return {{size, room, 0}}; }

/// The elements within `buffer`, which is laid out as `shape`, with an axis for each factor.
at::Tensor elements_in(const at::Tensor& buffer, const Shape& shape) {
  Dims sizes;
  Dims rooms;
  for (const bounds::Factor& factor : bounds::flattened(shape)) {
    sizes.push_back(factor.size);
    rooms.push_back(factor.room);
  }
  return buffer.as_strided(sizes, ops::contiguous_strides(rooms));
}

at::Tensor host_buffer(DType dtype, const Shape& shape) {
  return at::zeros(bounds::rooms_of(shape),
                   at::TensorOptions(at::kCPU).dtype(scalar_type_of(dtype)));
}

engine::Hold upload_as(c10::DeviceIndex device, DType dtype, const Shape& shape, const void* data) {
  const at::Tensor buffer = host_buffer(dtype, shape);
  const at::Tensor elements = elements_in(buffer, shape);
  elements.copy_(at::from_blob(const_cast<void*>(data), elements.sizes(), buffer.options()));
  return runtime().device(device).upload(
      std::make_shared<const Type>(Type{dtype, bounds::rooms_of(shape)}), buffer.const_data_ptr(),
      std::make_shared<const Shape>(shape), Origin::current().site);
}

Shape shape_of(const engine::Value& value) {
  return value.padding() ? *value.padding() : bounds::fixed_shape(value.type()->dims);
}

/// Costs no compile, but waits for `value`.
engine::Hold padded_by_host(c10::DeviceIndex device, const engine::Hold& value,
                            const Shape& shape) {
  const Shape old = shape_of(*value.ref());
  const at::Tensor buffer = host_buffer(value->type()->dtype, old);
  runtime().device(device).fetch(value, bytes_of(buffer));
  const at::Tensor elements = elements_in(buffer, old).contiguous();
  engine::Hold padded = upload_as(device, value->type()->dtype, shape, elements.const_data_ptr());
  padded->upload_key = value->upload_key;
  return padded;
}

engine::Hold padded_by_op(c10::DeviceIndex device, engine::Hold value, const Shape& shape) {
  const ir::Graph graph = bounds::relayout(value->type()->dtype, shape_of(*value.ref()), shape);
  auto fragment = std::make_shared<ir::Fragment>("torus::pad", graph);
  fragment->operands = {unpadded_type(*value.ref())};
  engine::Hold padded(std::make_shared<engine::Value>(
      fragment->results[0],
      bounds::varies(shape) ? std::make_shared<const Shape>(shape) : nullptr));
  const Origin origin = Origin::current();
  engine::Op op{.fragment = fragment, .site = origin.site};
  op.outputs.push_back(padded.ref());
  op.inputs.push_back(std::move(value));
  for (const ir::Node& node : graph.nodes) {
    if (!node.source.literal) continue;
    op.scalars.push_back(engine::Scalar::of(node.types[0].dtype, *node.source.literal));
  }
  runtime().device(device).record(std::move(op), switches().mode, origin.phase);
  return padded;
}

/// The shape for an upload with this key, which pads the axes that are known to change.
Shape shape_for_upload(uint64_t key, const Dims& sizes, c10::DeviceIndex device) {
  Shape shape = bounds::fixed_shape(sizes);
  if (!switches().dynamic_shapes || engine::uploads_ahead()) return shape;
  std::map<int64_t, Watched> axes;
  {
    const std::lock_guard lock(known().mutex);
    if (const auto found = known().uploads.find(key); found != known().uploads.end())
      axes = found->second;
  }
  if (axes.empty()) return shape;

  const std::vector<bounds::Hint> hints = recent_hints(device);
  for (const auto& [axis, watched] : axes) {
    if (sizes[axis] < 2 || !watched.history->changes(watched.place)) continue;
    const auto hint = std::ranges::find(hints, sizes[axis], &bounds::Hint::size);
    const bool declared = hint != hints.end() && hint->declared;
    const int64_t room =
        declared ? hint->room : bounds::bound_for(sizes[axis], axis, std::ssize(sizes));
    shape[axis] = padded_axis(sizes[axis], room);
    if (!declared) remember({sizes[axis], room}, device);
  }
  return bounds::is_wasteful(shape) ? bounds::fixed_shape(sizes) : shape;
}

}  // namespace

Type unpadded_type(const engine::Value& value) {
  if (!value.padding()) return *value.type();
  return {value.type()->dtype, bounds::sizes_of(*value.padding())};
}

engine::Hold upload_elements(c10::DeviceIndex index, const Type& type, const at::Tensor& source) {
  const void* data = source.const_data_ptr();
  engine::Device& device = runtime().device(index);
  device.note_new_data();
  const engine::Site site = Origin::current().site;
  const uint64_t key =
      mix(mix(mix(site.id, static_cast<uint64_t>(type.dtype)), type.dims.size()), learner(index)) |
      1;
  const Shape shape = shape_for_upload(key, type.dims, index);
  engine::Hold value = bounds::varies(shape) && !host().is_parameter(source)
                           ? upload_as(index, type.dtype, shape, data)
                           : device.upload(std::make_shared<const Type>(type), data, nullptr, site);
  value->upload_key = key;
  // A script that only infers may have dropped its model by the time that a plan looks for it.
  if (value->life && host().is_parameter(source)) value->role = engine::Role::kParameter;
  return value;
}

void read_elements(c10::DeviceIndex device, const engine::Hold& value,
                   std::span<std::byte> destination) {
  if (Capture::current() != nullptr) refuse_capture();
  Tape::Recorder::spoil();
  const engine::Site site = Origin::current().site;
  engine::Journal& journal = runtime().stats().journal;
  journal.note(engine::Journal::Event::kRead, site);
  if (value->padding() && !destination.empty()) {
    const at::Tensor buffer = host_buffer(value->type()->dtype, *value->padding());
    runtime().device(device).read(value, bytes_of(buffer), site);
    const at::Tensor elements = elements_in(buffer, *value->padding());
    at::from_blob(destination.data(), elements.sizes(), buffer.options()).copy_(elements);
  } else {
    runtime().device(device).read(value, destination, site);
  }
  warn_of_compiles();
  if (runtime().compiler().is_dry_run() && !engine::is_known(*value.ref())) {
    journal.note(engine::Journal::Event::kPlaceholder, site);
  }
}

engine::Hold unpadded(c10::DeviceIndex device, engine::Hold value) {
  if (!value->padding()) return value;
  const Shape exact = bounds::fixed_shape(bounds::sizes_of(*value->padding()));
  return padded_by_op(device, std::move(value), exact);
}

std::vector<bounds::Hint> recent_hints(c10::DeviceIndex device) {
  constexpr int64_t kTurns = 8;
  const int64_t turn = runtime().device(device).turn();
  const std::lock_guard lock(known().mutex);
  std::vector<bounds::Hint> hints;
  for (const auto& [hint, when] : known().hints[learner(device)]) {
    if (std::abs(turn - when) <= kTurns) hints.push_back(hint);
  }
  return hints;
}

bool pad_upload(const at::Tensor& tensor, const std::shared_ptr<bounds::History>& history,
                const std::map<int64_t, bounds::History::Place>& axes) {
  const engine::Hold value = value_of(tensor);
  if (value->upload_key == 0 || value->type()->bytes() > kMaxRoundTripBytes ||
      host().is_parameter(tensor)) {
    return false;
  }
  {
    const std::lock_guard lock(known().mutex);
    for (const auto& [axis, place] : axes)
      known().uploads[value->upload_key][axis] = {history, place};
  }
  const c10::DeviceIndex device = tensor.device().index();
  const Shape old = shape_of(*value.ref());
  Shape shape = shape_for_upload(value->upload_key, bounds::sizes_of(old), device);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (bounds::varies(old[axis]) || !bounds::varies(shape[axis])) shape[axis] = old[axis];
  }
  if (shape == old) return false;
  contents_of(tensor).replace(value.ref().get(), padded_by_host(device, value, shape));
  return true;
}

void pad_dimensions(const at::Tensor& tensor, const std::map<int64_t, bounds::Hint>& dimensions) {
  const ops::View view = view_of(tensor);
  const engine::Hold value = value_of(tensor);
  if (value->fill() || value->type()->dtype != view.dtype || !fills_storage(tensor) ||
      Capture::current() != nullptr) {
    return;
  }
  const Dims order = view.moving_axes();
  const Dims stored = view.stored_type().dims;
  const std::optional<Shape> old = bounds::regroup(shape_of(*value.ref()), stored);
  Shape shape = old.value_or(bounds::fixed_shape(stored));
  bool bounded = false;
  for (const auto& [dimension, hint] : dimensions) {
    if (view.sizes[dimension] < 2) continue;
    const int64_t axis = std::ranges::is_sorted(order)
                             ? dimension
                             : std::ranges::find(order, dimension) - order.begin();
    // Several factors are a merged batch and length, each with a bound already.
    if (shape[axis].size() == 1) shape[axis] = padded_axis(hint.size, hint.room);
    bounded = bounded || hint.bounded;
  }
  if (shape == old || !bounds::varies(shape) || (!bounded && bounds::is_wasteful(shape))) return;

  // An op that joins the queued one costs no compile of its own.
  const c10::DeviceIndex device = tensor.device().index();
  const bool computed = value->upload_key == 0;
  const bool by_op = value->type()->bytes() > kMaxRoundTripBytes ||
                     (computed && (value->padding() || switches().mode < engine::Mode::kFused ||
                                   runtime().device(device).is_queued(value)));
  contents_of(tensor).replace(value.ref().get(), by_op ? padded_by_op(device, value, shape)
                                                       : padded_by_host(device, value, shape));
}

void mark_dynamic(const at::Tensor& tensor, int64_t dimension, bounds::Hint hint) {
  pad_dimensions(tensor, {{dimension, hint}});
  if (hint.size > 1) remember(hint, tensor.device().index());
}

}  // namespace torus::aten
