#include "bounds/layouts.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"
#include "ir/reduce.h"
#include "ir/shape.h"

namespace torus::bounds {

using namespace ir;
using ir::pick;

namespace {

Say say_of(const Axis& axis) {
  const bool padded = varies(axis);
  Say say = Say::kFree;
  for (const Factor& factor : axis) {
    if (factor.varies() == padded) say = std::max(say, factor.say);
  }
  return say;
}

Shape stronger(Shape a, const Shape& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] = bounds::stronger(a[i], b[i]);
  return a;
}

double number_of(const Node& constant) {
  const int64_t bits = constant.lists[0][0];
  switch (constant.types[0].dtype) {
    case DType::kF32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case DType::kF64:
      return std::bit_cast<double>(bits);
    default:
      return static_cast<double>(bits);
  }
}

}  // namespace

Axis stronger(const Axis& a, const Axis& b) {
  Axis winner = say_of(b) > say_of(a) ? b : a;
  const auto alike = [](const Factor& x, const Factor& y) {
    return x.size == y.size && x.varies() == y.varies();
  };
  if (say_of(a) == say_of(b) && std::ranges::equal(a, b, alike)) {
    for (size_t i = 0; i < a.size(); ++i) winner[i].room = std::max(a[i].room, b[i].room);
  }
  return winner;
}

Shape adopted(Shape shape, Judge& judge) {
  for (Axis& axis : shape) {
    for (Factor& factor : axis) {
      if (factor.varies()) factor.id = judge.next_id();
      factor.say = factor.varies() ? Say::kPadded : Say::kPinned;
    }
  }
  return shape;
}

Axis compacted(const Axis& axis, Judge& judge) {
  if (axis.size() <= 1) return axis;
  return {{size_of(axis), room_of(axis), varies(axis) ? judge.next_id() : -1, say_of(axis)}};
}

int64_t batch_rank(const Node& node) {
  return std::ssize(node.types[0].dims) - (node.prim == Prim::kFft ? 1 : 2);
}

/// The verdict on one node, from those on its operands.
class Layouts::Inference {
 public:
  Inference(const Layouts& known, const Node& node, Judge& judge)
      : known_(known), node_(node), judge_(judge), ordinal_(judge.next_node()) {}

  Verdict of_parameter(const Input& input) {
    Shape shape = input.fill ? all_free(0) : fixed_shape(dims());
    if (input.shape && judge_.pads()) shape = adopted(*input.shape, judge_);
    for (int64_t axis = 0; axis < rank() && !input.fill; ++axis) {
      const History::Place place{ordinal_, -1 - axis};
      const bool changes = judge_.input_changes(place, dims()[axis], node_.types[0].dtype);
      if (!changes || varies(shape[axis])) continue;
      shape[axis] = fixed_axis(dims()[axis], Say::kUnsteady);
      verdict_.unsteady[axis] = place;
    }
    verdict_.shapes = {shape};
    return std::move(verdict_);
  }

  Verdict of_operation() {
    if (node_.prim == Prim::kWhile) {
      loop();
    } else if (node_.prim == Prim::kRandomBits) {
      verdict_.shapes = {fixed_shape(dims()), all_free(1)};
    } else if (const std::optional<Shape> shape = common_shape()) {
      verdict_.shapes.assign(node_.types.size(), *shape);
    } else {
      for (const Type& type : node_.types) verdict_.shapes.push_back(fixed_shape(type.dims));
    }
    return std::move(verdict_);
  }

 private:
  const Dims& dims() const { return node_.types[0].dims; }
  int64_t rank() const { return std::ssize(dims()); }
  const Shape& operand(size_t index) const { return known_[node_.operands[index]]; }
  const Dims& list(size_t index) const { return node_.lists[index]; }

  /// An axis whose size the op makes up, perhaps out of `source`.
  Axis free_axis(const Dims& sizes, int64_t axis, const Axis& source = {}, bool likely = false) {
    const int64_t size = sizes[axis];
    if (!judge_.size_changes({ordinal_, axis}, size, likely && varies(source))) {
      return fixed_axis(size, Say::kFree);
    }
    const int64_t inherited = varies(source) ? room_of(source) : 0;
    const bool is_part =
        varies(source) && size <= size_of(source) && node_.prim != Prim::kConcatenate;
    return {{size,
             is_part ? judge_.room_within(size, inherited)
                     : judge_.room_for(size, axis, std::ssize(sizes), inherited),
             judge_.next_id(), varies(source) ? say_of(source) : Say::kMoving}};
  }

  Shape all_free(size_t result) {
    const Dims& sizes = node_.types[result].dims;
    Shape shape;
    for (int64_t axis = 0; axis < std::ssize(sizes); ++axis)
      shape.push_back(free_axis(sizes, axis));
    return shape;
  }

  Shape strongest_of(size_t count) const {
    Shape shape = operand(0);
    for (size_t i = 1; i < count; ++i) shape = stronger(shape, operand(i));
    return shape;
  }

  /// Empty for a primitive that works only at its exact size.
  std::optional<Shape> common_shape() {
    switch (node_.prim) {
      case Prim::kScalar:
      case Prim::kCall:
      case Prim::kCustomCall:
        return std::nullopt;
      case Prim::kCholesky:
      case Prim::kFft:
      case Prim::kTriangularSolve:
        return batched();
      case Prim::kConstant:
        return constant();
      case Prim::kIota:
        return all_free(0);
      case Prim::kBroadcast:
        return broadcast();
      case Prim::kReshape:
        return reshape();
      case Prim::kTranspose:
        return pick(operand(0), list(0));
      case Prim::kBitcast: {
        Shape shape = operand(0);
        shape.resize(rank(), dims().empty() ? Axis() : fixed_axis(dims().back()));
        return shape;
      }
      case Prim::kSlice:
      case Prim::kDynamicSlice:
        return slice();
      case Prim::kDynamicUpdateSlice:
        return update();
      case Prim::kConcatenate:
        return concatenation();
      case Prim::kPad:
        return padding();
      case Prim::kReverse:
        return compacted_along(operand(0), list(0));
      case Prim::kSort:
        return compacted_along(strongest_of(node_.operands.size()), list(0));
      case Prim::kTopK: {
        Shape shape = operand(0);
        shape.back() = free_axis(dims(), rank() - 1, shape.back());
        return shape;
      }
      case Prim::kReduce:
        return pick(strongest_of(node_.types.size()), other_axes(std::ssize(operand(0)), list(0)));
      case Prim::kReduceWindow:
        return windows();
      case Prim::kDot:
        return dot();
      case Prim::kConvolution:
        return convolution();
      case Prim::kGather:
        return gather();
      case Prim::kScatter:
        return scatter();
      default:
        return strongest_of(node_.operands.size());
    }
  }

  Shape compacted_along(Shape shape, const Dims& axes) {
    for (const int64_t axis : axes) shape[axis] = compacted(shape[axis], judge_);
    return shape;
  }

  Shape batched() const {
    Shape shape = fixed_shape(dims());
    for (int64_t axis = 0; axis < batch_rank(node_); ++axis) {
      shape[axis] = bounds::stronger(operand(0)[axis], operand(node_.operands.size() - 1)[axis]);
    }
    return shape;
  }

  Shape constant() {
    uint64_t contents = 0;
    for (const int64_t word : list(0)) contents = mix(contents, word);
    const bool changes = judge_.constant_changes({ordinal_, -1}, static_cast<int64_t>(contents),
                                                 rank() == 0 ? number_of(node_) : 0);
    Shape shape = all_free(0);
    verdict_.at_run_time = {changes || varies(shape)};
    return shape;
  }

  Shape broadcast() {
    Shape shape(rank());
    for (size_t i = 0; i < list(0).size(); ++i) shape[list(0)[i]] = operand(0)[i];
    for (int64_t axis = 0; axis < rank(); ++axis) {
      if (shape[axis].empty()) shape[axis] = free_axis(dims(), axis);
    }
    return shape;
  }

  Shape reshape() {
    // The sizes are watched in any case, so that they are known by the time that they matter.
    Shape made_up = all_free(0);
    if (std::optional<Shape> shape = regroup(operand(0), dims())) return *shape;
    return made_up;
  }

  Shape slice() {
    Shape shape = operand(0);
    verdict_.at_run_time.resize(rank());
    for (int64_t axis = 0; axis < rank(); ++axis) {
      const int64_t whole = size_of(shape[axis]);
      if (dims()[axis] == whole) continue;
      if (node_.prim == Prim::kSlice) {
        const int64_t start = list(0)[axis];
        verdict_.at_run_time[axis] = judge_.offset_changes(
            {ordinal_, rank() + axis}, start, varies(shape[axis]) && 2 * start >= whole);
      }
      shape[axis] = free_axis(dims(), axis, shape[axis], 2 * dims()[axis] + 1 >= whole);
    }
    return shape;
  }

  Shape update() {
    Shape shape = operand(0);
    for (int64_t axis = 0; axis < rank(); ++axis) {
      const Axis& part = operand(1)[axis];
      shape[axis] = size_of(part) == dims()[axis] ? bounds::stronger(shape[axis], part)
                                                  : compacted(shape[axis], judge_);
    }
    return shape;
  }

  Shape concatenation() {
    const int64_t along = list(0)[0];
    Shape shape = operand(0);
    Axis widest;
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      shape[along] = operand(i)[along];
      if (varies(shape[along]) && room_of(shape[along]) > room_of(widest)) widest = shape[along];
      shape = stronger(shape, operand(i));
    }
    shape[along] = free_axis(dims(), along, widest, true);
    return shape;
  }

  Shape padding() {
    Shape shape = operand(0);
    verdict_.at_run_time.resize(rank());
    for (int64_t axis = 0; axis < rank(); ++axis) {
      if (list(0)[axis] == 0 && list(1)[axis] == 0 && list(2)[axis] == 0) continue;
      verdict_.at_run_time[axis] = judge_.offset_changes({ordinal_, rank() + axis}, list(0)[axis]);
      if (dims()[axis] == size_of(shape[axis])) {
        shape[axis] = compacted(shape[axis], judge_);
      } else {
        shape[axis] = free_axis(dims(), axis, shape[axis], true);
      }
    }
    return shape;
  }

  /// The positions that the window takes along `axis` of the result, which is its own `i`th.
  Axis positions(const Axis& input, int64_t axis, const Window& window, int64_t i) {
    const int64_t size = dims()[axis];
    if (!varies(input) || size < 2)
      return fixed_axis(size, varies(input) ? Say::kFree : say_of(input));
    // Wide margins make more positions than the input has places.
    const int64_t margins =
        window.low[i] + window.high[i] - (window.sizes[i] - 1) * window.dilations[i];
    const int64_t places = room_of(input) * window.input_dilations[i] +
                           std::max<int64_t>(margins - window.input_dilations[i] + 1, 0);
    return {{size, (places + window.strides[i] - 1) / window.strides[i], judge_.next_id(),
             say_of(input)}};
  }

  Shape windows() {
    const Window window = Window::of(node_);
    Shape shape = strongest_of(node_.types.size());
    for (int64_t axis = 0; axis < rank(); ++axis) {
      if (window.runs_along(axis, size_of(shape[axis]))) {
        shape[axis] = compacted(shape[axis], judge_);
      } else if (!window.stands_still(axis)) {
        shape[axis] = positions(shape[axis], axis, window, axis);
      }
    }
    return shape;
  }

  Shape dot() const {
    Shape shape = operand(0);
    for (int64_t axis = 0; axis + 2 < rank(); ++axis) {
      shape[axis] = bounds::stronger(shape[axis], operand(1)[axis]);
    }
    shape.back() = operand(1).back();
    return shape;
  }

  Shape convolution() {
    Shape shape = fixed_shape(dims());
    if (contraction_of(node_) == Contraction::kChannels) shape[0] = operand(0)[0];
    for (int64_t axis = 2; axis < rank(); ++axis) {
      if (varies(operand(1)[axis])) continue;
      shape[axis] = positions(operand(0)[axis], axis, Window::of(node_), axis - 2);
    }
    return shape;
  }

  Shape gather() const {
    Shape shape(operand(1).begin(), operand(1).end() - 1);
    for (const int64_t axis : other_axes(std::ssize(operand(0)), list(0))) {
      shape.push_back(operand(0)[axis]);
    }
    return shape;
  }

  Shape scatter() const {
    Shape shape = operand(0);
    size_t window = operand(1).size() - 1;
    for (const int64_t axis : other_axes(rank(), list(0))) {
      shape[axis] = bounds::stronger(shape[axis], operand(2)[window++]);
    }
    return shape;
  }

  void loop() {
    std::vector<Shape>& state = verdict_.shapes;
    for (size_t i = 0; i < node_.operands.size(); ++i) state.push_back(operand(i));
    const Graph& step = *node_.regions[1];
    verdict_.body.reset(new Layouts(step, state, judge_));
    for (size_t i = 0; i < state.size(); ++i) {
      state[i] = stronger(state[i], (*verdict_.body)[step.results[i]]);
    }
  }

  const Layouts& known_;
  const Node& node_;
  Judge& judge_;
  int32_t ordinal_;
  Verdict verdict_;
};

Layouts::Layouts(const Graph& graph, const std::vector<Input>& inputs, Judge& judge) {
  auto input = inputs.begin();
  for (const Node& node : graph.nodes) {
    Inference inference(*this, node, judge);
    verdicts_.push_back(node.prim == Prim::kParameter ? inference.of_parameter(*input++)
                                                      : inference.of_operation());
  }
}

Layouts::Layouts(const Graph& graph, const std::vector<Shape>& state, Judge& judge) {
  auto shape = state.begin();
  for (const Node& node : graph.nodes) {
    verdicts_.push_back(node.prim == Prim::kParameter
                            ? Verdict{.shapes = {*shape++}}
                            : Inference(*this, node, judge).of_operation());
  }
}

bool Layouts::any_varies() const {
  return std::ranges::any_of(verdicts_, [](const Verdict& verdict) {
    return std::ranges::any_of(verdict.shapes, [](const Shape& shape) { return varies(shape); }) ||
           std::ranges::count(verdict.at_run_time, true) > 0 ||
           (verdict.body && verdict.body->any_varies());
  });
}

bool Layouts::any_is_wasteful() const {
  return std::ranges::any_of(verdicts_, [](const Verdict& verdict) {
    return std::ranges::any_of(verdict.shapes, is_wasteful) ||
           (verdict.body && verdict.body->any_is_wasteful());
  });
}

}  // namespace torus::bounds
