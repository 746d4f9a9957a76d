#include "ir/builder.h"

#include <array>
#include <bit>

#include "ir/math.h"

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
  const Type type{dtype, {}};
  return add(Prim::kConstant, type, {}, str("value = dense<0x", std::hex, bits, "> : ", type));
}

Value Builder::integer(DType dtype, int64_t number) {
  if (is_inexact(dtype)) return constant(dtype, static_cast<double>(number));
  const int64_t spare_bits = 64 - 8 * size_of(dtype);
  std::string text;
  if (dtype == DType::kBool) {
    text = number != 0 ? "true" : "false";
  } else if (is_unsigned(dtype)) {
    text = str(static_cast<uint64_t>(number) << spare_bits >> spare_bits);
  } else {
    text = str(number << spare_bits >> spare_bits);
  }
  const Type type{dtype, {}};
  return add(Prim::kConstant, type, {}, str("value = dense<", text, "> : ", type));
}

Value Builder::iota(DType dtype, const Dims& dims, int64_t axis) {
  return add(Prim::kIota, {dtype, dims}, {}, str("iota_dimension = ", axis, " : i64"));
}

Value Builder::add(Prim prim, Type type, const Values& operands, std::string attributes) {
  return add(prim, std::vector{std::move(type)}, operands, std::move(attributes), nullptr)[0];
}

Values Builder::add(Prim prim, std::vector<Type> types, const Values& operands,
                    std::string attributes, std::shared_ptr<const Graph> region) {
  Node node{.prim = prim,
            .types = std::move(types),
            .attributes = std::move(attributes),
            .region = std::move(region)};
  for (const Type& type : node.types) {
    for (const int64_t size : type.dims) require(size >= 0, "negative size in ", type.dims);
  }
  for (const Value& operand : operands) {
    require(&operand.builder() == this, "a region cannot use a value from outside it");
    node.operands.push_back(operand.use());
  }
  Values results;
  for (size_t i = 0; i < node.types.size(); ++i) {
    results.emplace_back(this, Use{static_cast<int32_t>(nodes_.size()), static_cast<int32_t>(i)});
  }
  nodes_.push_back(std::move(node));
  return results;
}

std::shared_ptr<const Graph> Builder::region(const std::vector<DType>& parameters,
                                             const Body& body) {
  Builder inner;
  Values arguments;
  arguments.reserve(parameters.size());
  for (const DType dtype : parameters) arguments.push_back(inner.parameter({dtype, {}}, 0));
  // Nothing is pruned: a region's parameters are fixed by the op that owns it.
  Graph graph;
  for (const Value& result : body(arguments)) graph.results.push_back(result.use());
  graph.nodes.assign(inner.nodes_.begin(), inner.nodes_.end());
  return std::make_shared<const Graph>(std::move(graph));
}

Graph Builder::finish(const Values& results) const {
  std::vector<bool> needed(nodes_.size());
  for (const Value& result : results) needed[result.use().node] = true;
  for (size_t i = nodes_.size(); i-- > 0;) {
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
