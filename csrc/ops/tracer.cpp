#include "ops/tracer.h"

#include <algorithm>

#include "ir/shape.h"
#include "ops/strides.h"

namespace torus::ops {

using namespace ir;

namespace {

/// PyTorch's rule for writing in place: never to a lesser kind of number.
bool can_cast(DType from, DType to) {
  const auto kind = [](DType t) { return int{t != DType::kBool} + is_inexact(t) + is_complex(t); };
  return kind(from) <= kind(to);
}

Value without(Prim prim, Value x) { return x.node().prim == prim ? x.operand(0) : x; }

}  // namespace

Value Tracer::tensor(Access access) {
  const auto index = static_cast<int32_t>(tensors_.size());
  Tensor& tensor = tensors_.emplace_back();
  tensor.stored = call_.builder.parameter(access.stored(), index);
  if (access.has_run_time_offset()) {
    tensor.offset = call_.builder.scalar(access.offset_dtype(), {.index = offset_source(index)});
  }
  tensor.contents = access.read(tensor.stored, tensor.offset);
  recipe_.accesses.push_back(std::move(access));
  return tensor.contents;
}

Value Tracer::scalar(DType dtype, int32_t position) {
  return scalars_.emplace_back(call_.builder.scalar(dtype, {.index = position}));
}

Recipe Tracer::trace(const Lowering& lowering, std::vector<Argument> arguments,
                     const Request& request) {
  if (!lowering.takes_complex) {
    for (const Tensor& tensor : tensors_) supported_if(!is_complex(tensor.contents.dtype()));
    for (const Value& scalar : scalars_) supported_if(!is_complex(scalar.dtype()));
    for (const Argument& argument : arguments) {
      const auto* dtype = std::get_if<DType>(&argument);
      supported_if(dtype == nullptr || !is_complex(*dtype));
    }
  }
  const Values results = lowering.pointwise == Pointwise::kNo
                             ? lowering.lower(call_, arguments)
                             : Values{lower_pointwise(lowering, std::move(arguments), request)};
  for (size_t i = 0; i < results.size(); ++i) {
    add_output(lowering, results[i], request.in_place && i == 0);
  }
  recipe_.random_words = call_.random_words();
  if (request.check_nans && !computed_.empty()) check_nans(results);
  if (call_.status()) computed_.push_back(call_.status());
  if (computed_.empty()) return std::move(recipe_);

  const Graph graph = call_.builder.finish(computed_);
  auto fragment = std::make_shared<Fragment>(request.op_name, graph, call_.checks());
  for (const Node& node : graph.nodes) {
    if (node.prim == Prim::kScalar) recipe_.scalars.push_back({node.source, node.types[0].dtype});
    if (node.prim == Prim::kParameter) recipe_.inputs.push_back(node.source.index);
  }
  if (request.in_place && recipe_.outputs[0].origin == Recipe::Origin::kComputed &&
      !recipe_.inputs.empty() && recipe_.inputs[0] == 0) {
    fragment->overwrites = 0;
  }
  recipe_.fragment = std::move(fragment);
  return std::move(recipe_);
}

Value Tracer::lower_pointwise(const Lowering& lowering, std::vector<Argument> arguments,
                              const Request& request) {
  const DType operands =
      lowering.pointwise == Pointwise::kCommon ? request.common_dtype : request.result_dtype;
  const DType compute =
      lowering.pointwise == Pointwise::kArithmetic ? compute_type(operands) : operands;
  call_.result_dtype = request.result_dtype;
  Dims dims;
  for (size_t i = 0; i < arguments.size(); ++i) {
    Value* value = std::get_if<Value>(&arguments[i]);
    if (value == nullptr) continue;
    dims = broadcast_dims(dims, value->dims());
    if (lowering.passing[i] == Passing::kData) *value = convert(convert(*value, operands), compute);
  }
  return broadcast_to(convert(lowering.lower(call_, arguments)[0], request.result_dtype), dims);
}

Dims Tracer::strides_for(const Lowering& lowering, const Dims& sizes) const {
  std::vector<View> views;
  views.reserve(recipe_.accesses.size());
  for (const Access& access : recipe_.accesses) views.push_back(access.view());
  if (lowering.pointwise != Pointwise::kNo) {
    views.resize(views.size() + (scalars_.empty() ? 0 : 1));
    return pointwise_strides(sizes, views);
  }
  if (lowering.layout == Layout::kLikeInput) return pointwise_strides(sizes, {views.at(0)});

  const auto suggests = [&](const View& view) {
    return view.sizes.size() == sizes.size() && suggests_channels_last(view);
  };
  const bool channels_last = lowering.layout == Layout::kChannelsLastIfAll
                                 ? std::ranges::all_of(views, suggests)
                                 : std::ranges::any_of(lowering.format_sources, [&](int32_t i) {
                                     return suggests(views[i]);
                                   });
  return channels_last ? channels_last_strides(sizes) : contiguous_strides(sizes);
}

void Tracer::add_output(const Lowering& lowering, Value result, bool in_place) {
  Recipe::Output& output = recipe_.outputs.emplace_back();
  if (!result) return;

  Value stored;
  if (in_place) {
    const Access& access = recipe_.accesses.at(0);
    output.view = access.view();
    require(result.dims() == output.view.sizes && can_cast(result.dtype(), output.view.dtype),
            "cannot write a result of ", result.type(), " in place");
    stored =
        access.write(tensors_[0].stored, tensors_[0].offset, convert(result, output.view.dtype));
  } else {
    output.view = {result.dtype(), result.dims(), strides_for(lowering, result.dims())};
    // It fills its storage, so there is no old value.
    stored = Access(output.view, output.view.stored_type()).write(result, {}, result);
  }
  output.stored = std::make_shared<const Type>(stored.type());

  const Value moved = without(Prim::kReshape, stored);
  const Value repeated = without(Prim::kBroadcast, moved);
  if (result.elements() == 0) {
    output.origin = Recipe::Origin::kEmpty;
  } else if (moved.node().prim == Prim::kParameter) {
    output.origin = Recipe::Origin::kShared;
    output.shared = moved.node().source.index;
  } else if (repeated.node().prim == Prim::kScalar) {
    output.origin = Recipe::Origin::kFill;
    output.fill = {repeated.node().source, repeated.dtype()};
  } else {
    output.origin = Recipe::Origin::kComputed;
    computed_.push_back(stored);
  }
}

void Tracer::check_nans(const Values& results) {
  const auto has_nan = [&](const Values& values) {
    Value found = call_.builder.integer(DType::kBool, 0);
    for (const Value& value : values) {
      if (value && is_inexact(value.dtype())) found = found | any(is_nan(value));
    }
    return found;
  };
  if (std::ranges::none_of(results, [](Value x) { return x && is_inexact(x.dtype()); })) return;

  Values operands;
  for (const Tensor& tensor : tensors_) operands.push_back(tensor.contents);
  for (const Value& scalar : scalars_) {
    if (is_float(scalar.dtype())) operands.push_back(convert(scalar, DType::kF32));
  }
  call_.check(has_nan(results) & ~has_nan(operands), ErrorKind::kRuntime,
              "this op made a NaN out of operands that had none; "
              "torch.tpu.check_nans = False allows that");
}

}  // namespace torus::ops
