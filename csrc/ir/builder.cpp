#include "ir/builder.h"

#include <algorithm>
#include <array>
#include <bit>

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::ir {

std::string_view name_of(Prim prim) {
#define TORUS_NAME(name, text) text,
  static constexpr std::array kNames{TORUS_PRIMITIVES(TORUS_NAME) "parameter", "scalar"};
#undef TORUS_NAME
  return kNames[static_cast<size_t>(prim)];
}

Builder& Value::builder() const {
  require(builder_ != nullptr, "expected a tensor, but got None");
  return *builder_;
}

const Node& Value::node() const { return builder().nodes_[use_.node]; }

int64_t Value::dim(int64_t axis) const {
  require(axis >= -rank() && axis < rank(), "a tensor of shape ", dims(), " has no dimension ",
          axis);
  return dims()[axis < 0 ? axis + rank() : axis];
}

Value Builder::leaf(Prim prim, Type type, Source source) {
  const Value value = add(prim, std::move(type), {});
  nodes_.back().source = source;
  return value;
}

Value Builder::parameter(Type type, int32_t index) {
  return leaf(Prim::kParameter, std::move(type), {.index = index});
}

Value Builder::scalar(DType dtype, Source source) {
  return leaf(Prim::kScalar, {dtype, {}}, source);
}

Value Builder::constant(DType dtype, double number) {
  if (!is_inexact(dtype)) return integer(dtype, static_cast<int64_t>(number));
  if (is_complex(dtype)) {
    return complex(constant(real_type(dtype), number), constant(real_type(dtype), 0));
  }
  if (dtype < DType::kF32) return convert(constant(DType::kF32, number), dtype);

  // Hexadecimal is exact, and the only way to spell NaN and infinity.
  const uint64_t bits = dtype == DType::kF64 ? std::bit_cast<uint64_t>(number)
                                             : std::bit_cast<uint32_t>(static_cast<float>(number));
  return from_bits(dtype, {bits});
}

Value Builder::from_bits(DType dtype, std::array<uint64_t, 2> bits) {
  if (is_complex(dtype)) {
    if (dtype == DType::kC64) bits = {bits[0] & 0xffffffff, bits[0] >> 32};
    return complex(from_bits(real_type(dtype), {bits[0]}), from_bits(real_type(dtype), {bits[1]}));
  }
  const auto word = static_cast<int64_t>(bits[0]);
  if (!is_float(dtype)) return integer(dtype, word);
  const Type type{dtype, {}};
  return add(Prim::kConstant, type, {}, str("value = dense<0x", std::hex, bits[0], "> : ", type),
             {{word}});
}

Value Builder::integer(DType dtype, int64_t number) {
  if (is_inexact(dtype)) return constant(dtype, static_cast<double>(number));
  const int64_t spare_bits = 64 - 8 * size_of(dtype);
  std::string text;
  if (dtype == DType::kBool) {
    number = number != 0 ? 1 : 0;
    text = number != 0 ? "true" : "false";
  } else if (is_unsigned(dtype)) {
    text = str(static_cast<uint64_t>(number) << spare_bits >> spare_bits);
  } else {
    text = str(number << spare_bits >> spare_bits);
  }
  const Type type{dtype, {}};
  return add(Prim::kConstant, type, {}, str("value = dense<", text, "> : ", type), {{number}});
}

Value Builder::table(const Type& type, const std::vector<double>& numbers) {
  require(std::ssize(numbers) == type.elements(), "a table must fill its type");
  if (numbers.empty()) return broadcast_to(constant(type.dtype, 0), type.dims);
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string hex;
  Dims words;
  for (const double number : numbers) {
    uint64_t bits = std::bit_cast<uint64_t>(number);
    if (type.dtype == DType::kF32) bits = std::bit_cast<uint32_t>(static_cast<float>(number));
    if (is_integer(type.dtype)) bits = static_cast<int64_t>(number);
    words.push_back(static_cast<int64_t>(bits));
    for (int64_t byte = 0; byte < size_of(type.dtype); ++byte, bits >>= 8) {
      hex += {kDigits[bits >> 4 & 15], kDigits[bits & 15]};
    }
  }
  return add(Prim::kConstant, type, {}, str("value = dense<\"0x", hex, "\"> : ", type),
             {std::move(words)});
}

Value Builder::iota(DType dtype, const Dims& dims, int64_t axis) {
  return add(Prim::kIota, {dtype, dims}, {}, str("iota_dimension = ", axis, " : i64"), {{axis}});
}

Value Builder::add(Prim prim, Type type, const Values& operands, std::string attributes,
                   std::vector<Dims> lists) {
  return add(prim, std::vector{std::move(type)}, operands, std::move(attributes), {},
             std::move(lists))[0];
}

Values Builder::add(Prim prim, std::vector<Type> types, const Values& operands,
                    std::string attributes, Regions regions, std::vector<Dims> lists) {
  // A node belongs to the innermost loop that any operand comes from.
  for (const Value& operand : operands) {
    if (operand.builder().depth_ <= depth_) continue;
    return operand.builder().add(prim, std::move(types), operands, std::move(attributes),
                                 std::move(regions), std::move(lists));
  }
  Node node{.prim = prim,
            .types = std::move(types),
            .attributes = std::move(attributes),
            .lists = std::move(lists),
            .regions = std::move(regions)};
  for (const Type& type : node.types) {
    for (const int64_t size : type.dims) require(size >= 0, "negative size in ", type.dims);
  }
  for (const Value& operand : operands) node.operands.push_back(local(operand).use());
  Values results;
  for (size_t i = 0; i < node.types.size(); ++i) {
    results.emplace_back(this, Use{static_cast<int32_t>(nodes_.size()), static_cast<int32_t>(i)});
  }
  nodes_.push_back(std::move(node));
  return results;
}

Values Builder::splice(const Graph& graph, const Values& arguments, const Values& scalars) {
  std::vector<Values> made;
  const auto values_of = [&](const std::vector<Use>& uses) {
    Values values;
    for (const Use use : uses) values.push_back(made[use.node][use.result]);
    return values;
  };
  size_t next_argument = 0;
  size_t next_scalar = 0;
  for (const Node& node : graph.nodes) {
    if (node.prim < Prim::kParameter) {
      made.push_back(add(node.prim, node.types, values_of(node.operands), node.attributes,
                         node.regions, node.lists));
      continue;
    }
    const Value given =
        node.prim == Prim::kScalar ? scalars.at(next_scalar++) : arguments.at(next_argument++);
    require(given.type() == node.types[0], "expected ", node.types[0], ", but got ", given.type());
    made.push_back({given});
  }
  return values_of(graph.results);
}

Value Builder::local(Value value) {
  if (&value.builder() == this) return value;
  require(outer_ != nullptr, "a region cannot use a value from outside it");
  value = outer_->local(value);
  for (size_t i = 0; i < captured_.size(); ++i) {
    if (captured_[i].use() == value.use()) return captures_[i];
  }
  captured_.push_back(value);
  return captures_.emplace_back(parameter(value.type(), 0));
}

// Nothing is pruned: a region's parameters are fixed by the op that owns it.
std::shared_ptr<const Graph> Builder::as_region(const Values& results) {
  Graph graph;
  for (const Value& result : results) graph.results.push_back(local(result).use());
  for (const Value& capture : captures_) graph.results.push_back(capture.use());
  graph.nodes.assign(nodes_.begin(), nodes_.end());
  return std::make_shared<const Graph>(std::move(graph));
}

Regions Builder::region(const std::vector<DType>& parameters, const Body& body) {
  Builder inner;
  Values arguments;
  arguments.reserve(parameters.size());
  for (const DType dtype : parameters) arguments.push_back(inner.parameter({dtype, {}}, 0));
  return {inner.as_region(body(arguments))};
}

Values Builder::loop(const Values& state, const Body& body) {
  Builder* owner = &state.at(0).builder();
  Builder inner;
  Values arguments;
  for (const Value& value : state) {
    if (value.builder().depth_ > owner->depth_) owner = &value.builder();
    arguments.push_back(inner.parameter(value.type(), 0));
  }
  inner.outer_ = owner;
  inner.depth_ = owner->depth_ + 1;
  const Values next = body(arguments);
  require(std::ranges::equal(next, state, {}, &Value::type, &Value::type),
          "a loop must keep the types of its state");
  const auto step = inner.as_region(next);

  // What the body took from outside goes round the loop unchanged.
  Values operands = state;
  operands.insert(operands.end(), inner.captured_.begin(), inner.captured_.end());
  Builder condition;
  std::vector<Type> types;
  for (const Value& operand : operands)
    types.push_back(condition.parameter(operand.type(), 0).type());
  Values results = owner->add(Prim::kWhile, types, operands, {},
                              {condition.as_region({Value(&condition, Use{})}), step});
  results.resize(state.size());
  return results;
}

Graph Builder::finish(const Values& results, bool keep_parameters) const {
  std::vector<bool> needed(nodes_.size());
  for (const Value& result : results) needed[result.use().node] = true;
  for (size_t i = nodes_.size(); i-- > 0;) {
    if (keep_parameters && nodes_[i].prim == Prim::kParameter) needed[i] = true;
    if (!needed[i]) continue;
    for (const Use operand : nodes_[i].operands) needed[operand.node] = true;
  }

  Graph graph;
  std::vector<int32_t> position(nodes_.size());
  for (size_t i = 0; i < nodes_.size(); ++i) {
    if (!needed[i]) continue;
    position[i] = static_cast<int32_t>(graph.nodes.size());
    graph.nodes.push_back(nodes_[i]);
    for (Use& operand : graph.nodes.back().operands) operand.node = position[operand.node];
  }
  for (const Value& result : results) {
    graph.results.push_back({position[result.use().node], result.use().result});
  }
  return graph;
}

std::string array_attribute(const Dims& values) {
  std::string text = "array<i64";
  for (size_t i = 0; i < values.size(); ++i) text += str(i == 0 ? ": " : ", ", values[i]);
  return text + ">";
}

}  // namespace torus::ir
