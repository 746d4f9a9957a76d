#include "bounds/translator.h"

#include <algorithm>

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::bounds {

using namespace ir;

Translator::Translator(const Graph& graph, const Layouts& layouts,
                       const std::vector<Argument>& arguments, Builder& builder, Places& places,
                       Judge& judge)
    : graph_(graph),
      layouts_(layouts),
      builder_(builder),
      places_(places),
      judge_(judge),
      built_(graph.nodes.size()) {
  auto argument = arguments.begin();
  for (int32_t i = 0; i < std::ssize(graph.nodes); ++i) {
    if (graph.nodes[i].prim == Prim::kParameter) arguments_[i] = *argument++;
  }
}

Value Translator::get(Use use, const Shape& shape) {
  const Type& type = graph_.type_of(use);
  if (type.elements() == 0) return full(builder_, {type.dtype, rooms_of(shape)}, 0);

  // A loop or a call runs once, whatever shapes its results are wanted in.
  const Prim prim = graph_.nodes[use.node].prim;
  const Shape key = prim == Prim::kWhile || prim == Prim::kCall ? Shape() : shape;
  auto& known = built_[use.node];
  auto found = std::ranges::find(known, key, &std::pair<Shape, Built>::first);
  if (found == known.end()) found = known.emplace(known.end(), key, build(use.node, shape));
  const auto& [value, made] = found->second[use.result];
  return value.rank() == 0 ? broadcast_to(value, rooms_of(shape))
                           : places_.moved(value, made, shape);
}

Translator::Built Translator::build(int32_t index, const Shape& wanted) {
  const Node& node = graph_.nodes[index];
  Request request{node, layouts_[index], wanted};
  const auto all = [&](const Values& values) {
    Built built;
    for (const Value& value : values) built.push_back({value, request.shape});
    return built;
  };
  const auto one = [&](Value value) { return all({value}); };

  switch (node.prim) {
    case Prim::kParameter:
      return {arguments_.at(index)};
    case Prim::kScalar:
      return one(builder_.scalar(node.types[0].dtype, node.source));
    case Prim::kConstant:
      if (!request.verdict.at_run_time[0]) return exact(request);
      if (wanted.empty()) return one(places_.argument(node.types[0].dtype, node.lists[0][0]));
      request.shape = request.verdict.shapes[0];
      return one(places_.table(node.types[0].dtype, request.shape, node.lists[0]));
    case Prim::kIota: {
      const int64_t axis = node.lists[0][0];
      const DType dtype = node.types[0].dtype;
      return one(is_compact(wanted[axis]) ? builder_.iota(dtype, rooms_of(wanted), axis)
                                          : ir::broadcast(places_.indices(wanted[axis], dtype),
                                                          rooms_of(wanted), {axis}));
    }
    case Prim::kTranspose:
      return one(transpose(operand(node, 0, pick(wanted, inverse(node.lists[0]))), node.lists[0]));
    case Prim::kBroadcast:
      return one(broadcast(request));
    case Prim::kReshape:
      return one(reshape(request));
    case Prim::kSlice:
    case Prim::kDynamicSlice:
      return one(slice(request));
    case Prim::kDynamicUpdateSlice:
      return one(update(request));
    case Prim::kConcatenate:
      return one(concatenation(request));
    case Prim::kPad:
      return one(padding(request));
    case Prim::kReverse:
      return one(reversal(request));
    case Prim::kGather:
      return one(gather(request));
    case Prim::kScatter:
      return one(scatter(request));
    case Prim::kReduce:
      return all(reduction(request));
    case Prim::kReduceWindow:
      return all(windows(request));
    case Prim::kSort:
      return all(sort(request));
    case Prim::kTopK:
      return all(top_k(request));
    case Prim::kDot:
      return one(dot(request));
    case Prim::kConvolution:
      return one(convolution(request));
    case Prim::kRandomBits:
      return random_bits(request);
    case Prim::kWhile:
      return loop(request);
    case Prim::kCholesky:
    case Prim::kFft:
    case Prim::kTriangularSolve:
      return one(batched(request));
    case Prim::kCall:
    case Prim::kCustomCall:
      return exact(request);
    default:
      return all(same_shape(request));
  }
}

Values Translator::copy(const Request& request, const Values& operands) {
  const Node& node = request.node;
  std::vector<Type> types = node.types;
  for (Type& type : types) type.dims = rooms_of(request.shape);
  return builder_.add(node.prim, types, operands, node.attributes, node.regions, node.lists);
}

void Translator::compact_result(Request& request, int64_t axis) {
  request.shape[axis] = compacted(request.shape[axis], judge_);
}

Values Translator::same_shape(Request& request) {
  const Node& node = request.node;
  Shape shape = request.shape;
  // A bitcast adds or takes a last axis, of the bytes of one element.
  const Dims& dims = graph_.type_of(node.operands[0]).dims;
  if (dims.size() < shape.size()) request.shape.back() = fixed_axis(request.dims().back());
  shape.resize(dims.size(), dims.empty() ? Axis() : fixed_axis(dims.back()));
  Values operands;
  for (const Use use : node.operands) operands.push_back(get(use, shape));
  return copy(request, operands);
}

Value Translator::batched(Request& request) {
  const auto within_batch = [&](const Dims& sizes) {
    Shape shape = fixed_shape(sizes);
    std::copy_n(request.shape.begin(), batch_rank(request.node), shape.begin());
    return shape;
  };
  Values operands;
  for (const Use use : request.node.operands) {
    operands.push_back(get(use, within_batch(graph_.type_of(use).dims)));
  }
  request.shape = within_batch(request.dims());
  return copy(request, operands)[0];
}

Translator::Built Translator::exact(const Request& request) {
  const Node& node = request.node;
  Values operands;
  for (const Use use : node.operands) {
    operands.push_back(get(use, fixed_shape(graph_.type_of(use).dims)));
  }
  Built built;
  for (const Value& result :
       builder_.add(node.prim, node.types, operands, node.attributes, node.regions, node.lists)) {
    built.push_back({result, fixed_shape(result.dims())});
  }
  return built;
}

// An element gets the draw that it would get with no padding. Otherwise a dropout that is run again
// by activation checkpointing could differ from the first.
Translator::Built Translator::random_bits(const Request& request) {
  if (!varies(request.shape)) return exact(request);
  const Node& node = request.node;
  const Axis all = flattened(request.shape);
  const Shape state = fixed_shape(request.dims());
  const Values results =
      builder_.add(node.prim, {node.types[0], {node.types[1].dtype, {room_of(all)}}},
                   {operand(node, 0, state)}, node.attributes);
  // The stream is cut into the same rows, so that whole rows move.
  Axis stream = all;
  const bool has_rows = !all.back().varies();
  if (has_rows) stream.pop_back();
  stream = compacted(stream, judge_);
  if (has_rows) stream.push_back(all.back());
  const Value bits = places_.moved(results[1], {stream}, {all});
  return {{results[0], state}, {ir::reshape(bits, rooms_of(request.shape)), request.shape}};
}

Translator::Built Translator::loop(const Request& request) {
  const std::vector<Shape>& shapes = request.verdict.shapes;
  const auto with_shapes = [&](const Values& values) {
    Built built;
    for (size_t i = 0; i < values.size(); ++i) built.push_back({values[i], shapes[i]});
    return built;
  };
  Values state;
  for (size_t i = 0; i < shapes.size(); ++i) state.push_back(operand(request.node, i, shapes[i]));

  const Graph& step = *request.node.regions[1];
  return with_shapes(Builder::loop(state, [&](const Values& current) {
    Translator body(step, *request.verdict.body, with_shapes(current), current[0].builder(),
                    places_, judge_);
    Values next;
    for (size_t i = 0; i < shapes.size(); ++i) next.push_back(body.get(step.results[i], shapes[i]));
    return next;
  }));
}

}  // namespace torus::bounds
