#include "ir/reduce.h"

#include <algorithm>
#include <array>

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::ir {
namespace {

Body combining(Prim combine) {
  return [combine](const Values& pair) { return Values{binary(combine, pair[0], pair[1])}; };
}

Values add_reduction(Prim prim, const Values& inputs, const Values& initial, const Dims& dims,
                     std::string attributes, std::vector<Dims> lists, const Body& body) {
  std::vector<Type> types;
  std::vector<DType> scalars;
  for (const Value& input : inputs) types.push_back({input.dtype(), dims});
  Values operands = inputs;
  operands.insert(operands.end(), initial.begin(), initial.end());
  for (const Value& operand : operands) scalars.push_back(operand.dtype());
  return inputs[0].builder().add(prim, types, operands, std::move(attributes),
                                 Builder::region(scalars, body), std::move(lists));
}

Dims or_ones(const Dims& values, size_t count) { return values.empty() ? Dims(count, 1) : values; }

std::string padding_attribute(const Dims& low, const Dims& high) {
  std::string rows;
  for (size_t i = 0; i < low.size(); ++i) rows += str(i > 0 ? ", " : "", Dims{low[i], high[i]});
  return str("padding = dense<[", rows, "]> : tensor<", low.size(), "x2xi64>");
}

std::string precision_attribute(Precision precision) {
  constexpr std::array kNames{"DEFAULT", "HIGH", "HIGHEST"};
  const std::string one =
      str("#stablehlo<precision ", kNames.at(static_cast<size_t>(precision)), ">");
  return str("precision_config = [", one, ", ", one, "]");
}

Value rounded_to_bfloat16(Value x) {
  if (is_complex(x.dtype())) {
    return complex(rounded_to_bfloat16(real(x)), rounded_to_bfloat16(imag(x)));
  }
  return x.builder().add(Prim::kReducePrecision, x.type(), {x},
                         "exponent_bits = 8 : i32, mantissa_bits = 7 : i32");
}

/// A TPU's passes over float32 operands, each made of one exact product.
template <class Product>
Value emulate_passes(Value a, Value b, Precision precision, const Product& exact) {
  const Value a_high = rounded_to_bfloat16(a);
  const Value b_high = rounded_to_bfloat16(b);
  const Value first = exact(a_high, b_high);
  if (precision == Precision::kEmulatedDefault) return first;
  const Value rest = exact(a_high, rounded_to_bfloat16(b - b_high)) +
                     exact(rounded_to_bfloat16(a - a_high), b_high);
  return select(is_inf(first), first, first + rest);
}

}  // namespace

Value identity_of(Prim combine, Value x) {
  switch (combine) {
    case Prim::kMaximum:
      return lowest(x.builder(), x.dtype());
    case Prim::kMinimum:
      return highest(x.builder(), x.dtype());
    case Prim::kMultiply:
    case Prim::kAnd:
      return like(x, 1);
    default:
      return like(x, 0);
  }
}

Values reduce(const Values& inputs, const Values& initial, const Dims& axes, const Body& body) {
  if (axes.empty()) return inputs;
  return add_reduction(Prim::kReduce, inputs, initial,
                       pick(inputs[0].dims(), other_axes(inputs[0].rank(), axes)),
                       "dimensions = " + array_attribute(axes), {axes}, body);
}

Value reduce(Prim combine, Value x, const Dims& axes) {
  return reduce({x}, {identity_of(combine, x)}, axes, combining(combine))[0];
}

Value mean(Value x, const Dims& axes) { return sum(x, axes) / extent(x, axes, x.dtype()); }

Value any(Value mask) { return reduce(Prim::kOr, mask, axes_between(0, mask.rank())); }

Value keep_axes(Value reduced, Value original, const Dims& axes) {
  Dims dims = original.dims();
  for (const int64_t axis : axes) dims[axis] = 1;
  return reshape(reduced, dims);
}

Dims Window::positions(const Dims& input) const {
  const Dims spread = or_ones(input_dilations, input.size());
  const Dims dilation = or_ones(dilations, input.size());
  Dims counts;
  for (size_t i = 0; i < input.size(); ++i) {
    require(sizes[i] > 0 && strides[i] > 0 && dilation[i] > 0 && spread[i] > 0,
            "a window's sizes, strides and dilations must be positive");
    const int64_t padded = (input[i] - 1) * spread[i] + 1 + low[i] + high[i];
    const int64_t span = (sizes[i] - 1) * dilation[i] + 1;
    require(padded >= span, "a window of ", sizes, " does not fit an input of ", input);
    counts.push_back((padded - span) / strides[i] + 1);
  }
  return counts;
}

bool Window::is_dilated() const {
  return std::ranges::any_of(dilations, [](int64_t dilation) { return dilation > 1; });
}

bool Window::runs_along(int64_t axis, int64_t size) const {
  return size > 1 && sizes[axis] == size && low[axis] == size - 1 && high[axis] == 0 &&
         strides[axis] == 1 && dilations[axis] == 1;
}

std::optional<int64_t> Window::scanned_axis(const Dims& input) const {
  Dims moving = axes_between(0, std::ssize(input));
  std::erase_if(moving, [&](int64_t axis) { return stands_still(axis); });
  const bool scans = moving.size() == 1 && runs_along(moving[0], input[moving[0]]);
  return scans ? std::optional(moving[0]) : std::nullopt;
}

std::vector<Dims> Window::lists() const {
  const size_t count = sizes.size();
  return {sizes, strides, low, high, or_ones(dilations, count), or_ones(input_dilations, count)};
}

Window Window::of(const Node& node) {
  const std::vector<Dims>& lists = node.lists;
  return {lists.at(0), lists.at(1), lists.at(2), lists.at(3), lists.at(4), lists.at(5)};
}

bool has_64_bit_result(const Node& node) {
  return std::ranges::any_of(node.types,
                             [](const Type& type) { return size_of(real_type(type.dtype)) == 8; });
}

Values reduce_window(const Values& inputs, const Values& initial, const Window& window,
                     const Body& body) {
  const Dims& dims = inputs[0].dims();
  const size_t moving = window.sizes.size();
  const auto split = dims.end() - static_cast<ptrdiff_t>(moving);
  const Dims ones(dims.size() - moving, 1);
  const Dims zeros(dims.size() - moving, 0);
  const Window whole{.sizes = joined(ones, window.sizes),
                     .strides = joined(ones, window.strides),
                     .low = joined(zeros, window.low),
                     .high = joined(zeros, window.high),
                     .dilations = joined(ones, or_ones(window.dilations, moving))};
  return add_reduction(Prim::kReduceWindow, inputs, initial,
                       joined({dims.begin(), split}, window.positions({split, dims.end()})),
                       str("window_dimensions = ", array_attribute(whole.sizes),
                           ", window_strides = ", array_attribute(whole.strides),
                           ", window_dilations = ", array_attribute(whole.dilations), ", ",
                           padding_attribute(whole.low, whole.high)),
                       whole.lists(), body);
}

Value reduce_window(Prim combine, Value x, const Window& window) {
  return reduce_window({x}, {identity_of(combine, x)}, window, combining(combine))[0];
}

// By doubling the distance, since the TPU compiler aborts on a window with an unusual body.
Values scan(const Values& inputs, const Values& initial, int64_t axis, const Body& body) {
  Values running = inputs;
  for (int64_t distance = 1; distance < running[0].dim(axis); distance *= 2) {
    Dims later(running[0].rank(), 0);
    Dims fewer = later;
    later[axis] = distance;
    fewer[axis] = -distance;
    Values operands;
    for (size_t i = 0; i < running.size(); ++i)
      operands.push_back(pad(running[i], initial[i], later, fewer));
    operands.insert(operands.end(), running.begin(), running.end());
    running = body(operands);
  }
  return running;
}

Value scan(Prim combine, Value x, int64_t axis) {
  if (x.elements() == 0) return x;
  const Dims ones(x.rank(), 1);
  const Dims zeros(x.rank(), 0);
  Window window{.sizes = ones, .strides = ones, .low = zeros, .high = zeros};
  window.sizes[axis] = x.dim(axis);
  window.low[axis] = x.dim(axis) - 1;
  return reduce_window(combine, x, window);
}

Values sort(const Values& inputs, int64_t axis, const Body& before) {
  std::vector<Type> types;
  std::vector<DType> scalars;
  for (const Value& input : inputs) {
    types.push_back(input.type());
    scalars.insert(scalars.end(), 2, input.dtype());
  }
  return inputs[0].builder().add(Prim::kSort, types, inputs,
                                 str("dimension = ", axis, " : i64, is_stable = true"),
                                 Builder::region(scalars, before), {{axis}});
}

Values top_k(Value x, int64_t k) {
  Dims dims = x.dims();
  dims.back() = k;
  return x.builder().add(Prim::kTopK, {{x.dtype(), dims}, {DType::kI32, dims}}, {x},
                         str("k = ", k, " : i64"));
}

Value matmul(Value a, Value b, DType result, Precision precision) {
  if (precision > Precision::kHighest) {
    return emulate_passes(a, b, precision, [&](Value left, Value right) {
      return matmul(left, right, result, Precision::kHighest);
    });
  }
  const Dims batch = axes_between(0, a.rank() - 2);
  require(a.rank() >= 2 && a.rank() == b.rank() && a.dim(-1) == b.dim(-2) &&
              a.dtype() == b.dtype() && pick(a.dims(), batch) == pick(b.dims(), batch),
          "cannot multiply ", a.type(), " by ", b.type());
  const Type type{result, joined(pick(a.dims(), batch), {a.dim(-2), b.dim(-1)})};
  if (a.elements() == 0 || b.elements() == 0) return full(a.builder(), type, 0);
  return a.builder().add(
      Prim::kDot, type, {a, b},
      str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", batch,
          ", rhs_batching_dimensions = ", batch, ", lhs_contracting_dimensions = [", a.rank() - 1,
          "], rhs_contracting_dimensions = [", a.rank() - 2, "]>, ",
          precision_attribute(precision)));
}

Value convolve(Value x, Value kernel, Window window, int64_t groups, Contraction contraction,
               DType result, Precision precision) {
  if (precision > Precision::kHighest) {
    return emulate_passes(x, kernel, precision, [&](Value left, Value right) {
      return convolve(left, right, window, groups, contraction, result, Precision::kHighest);
    });
  }
  const bool channels = contraction == Contraction::kChannels;
  require(x.rank() == kernel.rank() && x.dtype() == kernel.dtype() && groups > 0 &&
              (channels ? x.dim(1) == kernel.dim(1) * groups && kernel.dim(0) % groups == 0
                        : x.dim(0) == kernel.dim(0)),
          "cannot convolve ", x.type(), " with ", kernel.type(), " in ", groups, " groups");
  const Dims spatial = axes_between(2, x.rank());
  window.sizes = pick(kernel.dims(), spatial);
  const Dims leading =
      channels ? Dims{x.dim(0), kernel.dim(0)} : Dims{kernel.dim(1), x.dim(1) / groups};
  const Type type{result, joined(leading, window.positions(pick(x.dims(), spatial)))};
  if (x.elements() == 0 || kernel.elements() == 0) return full(x.builder(), type, 0);

  std::vector<Dims> lists = window.lists();
  lists.push_back({static_cast<int64_t>(contraction), groups, static_cast<int64_t>(precision)});
  std::string rest;
  for (size_t i = 0; i < spatial.size(); ++i) rest += str(", ", i);
  const char* data = channels ? "[b, f" : "[f, b";
  return x.builder().add(
      Prim::kConvolution, type, {x, kernel},
      str("dimension_numbers = #stablehlo.conv<", data, rest, "]x", channels ? "[o, i" : "[i, o",
          rest, "]->", data, rest, "]>, window_strides = ", array_attribute(window.strides), ", ",
          padding_attribute(window.low, window.high),
          ", lhs_dilation = ", array_attribute(or_ones(window.input_dilations, spatial.size())),
          ", rhs_dilation = ", array_attribute(or_ones(window.dilations, spatial.size())),
          ", feature_group_count = ", channels ? groups : 1, " : i64, batch_group_count = ",
          channels ? 1 : groups, " : i64, ", precision_attribute(precision)),
      std::move(lists));
}

Value random_bits(Value key, Value counter, Value round, const Dims& dims) {
  const Value state =
      concatenate({reshape(key, {1}), reshape(counter, {1}), reshape(round, {1})}, 0);
  return key.builder().add(Prim::kRandomBits, {state.type(), {DType::kU32, dims}}, {state},
                           "rng_algorithm = #stablehlo<rng_algorithm PHILOX>")[1];
}

}  // namespace torus::ir
