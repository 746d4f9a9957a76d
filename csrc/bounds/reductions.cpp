// The primitives that combine elements, over padded arrays.

#include <algorithm>

#include "bounds/translator.h"
#include "ir/math.h"
#include "ir/reduce.h"
#include "ir/shape.h"

namespace torus::bounds {

using namespace ir;
using ir::pick;

namespace {

Values spliced(const Node& node, const Values& arguments) {
  return arguments[0].builder().splice(*node.regions[0], arguments);
}

/// Makes the window take `positions` over `room` places. What it would have padded the input's end
/// with depends on the size, and the masked padding serves as well.
void fit(Window& window, int64_t i, int64_t room, int64_t positions) {
  const int64_t reach =
      (positions - 1) * window.strides[i] + (window.sizes[i] - 1) * window.dilations[i];
  window.high[i] = reach - window.low[i] - (room - 1) * window.input_dilations[i];
}

}  // namespace

Values Translator::reduction(Request& request) {
  const Node& node = request.node;
  const Dims& axes = node.lists[0];
  const size_t count = node.types.size();
  Shape source = natural(node, 0);
  for (const int64_t axis : axes) {
    for (size_t i = 1; i < count; ++i)
      source[axis] = stronger(source[axis], natural(node, i)[axis]);
  }
  auto kept = request.shape.begin();
  for (const int64_t axis : other_axes(std::ssize(source), axes)) source[axis] = *kept++;

  Values operands(2 * count);
  for (size_t i = 0; i < count; ++i) {
    operands[count + i] = operand(node, count + i, {});
    operands[i] = places_.masked(operand(node, i, source), source, axes, operands[count + i]);
  }
  return copy(request, operands);
}

Values Translator::windows(Request& request) {
  const Node& node = request.node;
  const size_t count = node.types.size();
  Window window = Window::of(node);
  Shape source = request.shape;
  Dims moving;
  for (int64_t axis = 0; axis < request.rank(); ++axis) {
    if (window.runs_along(axis, size_of(natural(node, 0)[axis]))) {
      compact_result(request, axis);
      source[axis] = request.shape[axis];
      window.sizes[axis] = room_of(source[axis]);
      window.low[axis] = window.sizes[axis] - 1;
    } else if (!window.stands_still(axis)) {
      moving.push_back(axis);
      compact_result(request, axis);
      source[axis] = compact_axis(node, 0, axis);
      fit(window, axis, room_of(source[axis]), room_of(request.shape[axis]));
    }
  }

  Values inputs;
  Values initial;
  for (size_t i = 0; i < count; ++i) {
    initial.push_back(operand(node, count + i, {}));
    inputs.push_back(places_.masked(operand(node, i, source), source, moving, initial[i]));
  }
  return reduce_window(inputs, initial, window,
                       [&](const Values& pairs) { return spliced(node, pairs); });
}

Values Translator::sort(Request& request) {
  const Node& node = request.node;
  const int64_t axis = node.lists[0][0];
  compact_result(request, axis);
  Values inputs;
  for (const Use use : node.operands) inputs.push_back(get(use, request.shape));
  const Value occupied = places_.occupied(request.shape, {axis});
  if (!occupied) return copy(request, inputs);

  inputs.push_back(occupied);
  Values results = ir::sort(inputs, axis, [&](const Values& pairs) {
    const auto flags = pairs.end() - 2;
    return Values{flags[0] & (~flags[1] | spliced(node, {pairs.begin(), flags})[0])};
  });
  results.pop_back();
  return results;
}

// The padding ties with the lowest number at best, and comes after every element.
Values Translator::top_k(Request& request) {
  const int64_t last = request.rank() - 1;
  compact_result(request, last);
  Shape source = request.shape;
  source[last] = compact_axis(request.node, 0, last);
  const Value x = operand(request.node, 0, source);
  const Value filler = lowest(builder_, x.dtype());
  const int64_t k = room_of(request.shape[last]);
  const Dims none(x.rank(), 0);
  Dims more = none;
  more[last] = std::max<int64_t>(k - x.dim(last), 0);
  return ir::top_k(pad(places_.masked(x, source, {last}, filler), filler, none, more), k);
}

Value Translator::dot(Request& request) {
  const Node& node = request.node;
  const int64_t last = request.rank() - 1;
  Shape left = request.shape;
  Shape right = request.shape;
  left[last] = right[last - 1] = stronger(natural(node, 0)[last], natural(node, 1)[last - 1]);
  // Both sides are cleared, since zero times NaN is NaN.
  const Value a = operand(node, 0, left);
  const Value b = operand(node, 1, right);
  return copy(request, {places_.masked(a, left, {last}, like(a, 0)),
                        places_.masked(b, right, {last - 1}, like(b, 0))})[0];
}

Value Translator::convolution(Request& request) {
  const Node& node = request.node;
  Shape input = fixed_shape(sizes_of(natural(node, 0)));
  Shape kernel = fixed_shape(sizes_of(natural(node, 1)));
  const Dims spatial = axes_between(2, request.rank());
  Dims summed = spatial;
  request.shape[1] = fixed_axis(request.dims()[1]);
  if (contraction_of(node) == Contraction::kChannels) {
    input[0] = request.shape[0];
  } else {
    request.shape[0] = fixed_axis(request.dims()[0]);
    input[0] = kernel[0] = stronger(natural(node, 0)[0], natural(node, 1)[0]);
    summed.push_back(0);
  }
  for (const int64_t axis : spatial) {
    compact_result(request, axis);
    input[axis] = compact_axis(node, 0, axis);
    kernel[axis] = compact_axis(node, 1, axis);
  }
  Value x = operand(node, 0, input);
  Value k = operand(node, 1, kernel);
  x = places_.masked(x, input, summed, like(x, 0));
  k = places_.masked(k, kernel, summed, like(k, 0));

  Window window = Window::of(node);
  for (const int64_t axis : spatial) {
    window.sizes[axis - 2] = k.dim(axis);
    fit(window, axis - 2, x.dim(axis), room_of(request.shape[axis]));
  }
  const Dims& how = node.lists.back();
  return convolve(x, k, window, how[1], contraction_of(node), node.types[0].dtype,
                  static_cast<Precision>(how[2]));
}

}  // namespace torus::bounds
