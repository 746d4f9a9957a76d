#include "ir/guard.h"

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::ir {
namespace {

bool only_rearranges(Value x) {
  return x.node().prim == Prim::kReshape || x.node().prim == Prim::kTranspose;
}

Values all_operands(Value x) {
  Values operands;
  for (size_t i = 0; i < x.node().operands.size(); ++i) operands.push_back(x.operand(i));
  return operands;
}

/// `written` as it is if `allowed`, and else `old`. Empty if it is no partial write to `old`.
Value held_back(Value written, Value old, Value allowed) {
  const Node& node = written.node();
  Values operands = all_operands(written);
  if (only_rearranges(written)) {
    operands[0] = held_back(operands[0], old, allowed);
    if (!operands[0]) return {};
  } else if (node.prim == Prim::kScatter || node.prim == Prim::kDynamicUpdateSlice) {
    Value target = operands[0];
    while (only_rearranges(target)) target = target.operand(0);
    if (target.use() != old.use() || operands[1].elements() == 0) return {};
    // A scatter drops the updates whose indices are out of range.
    const Value otherwise =
        node.prim == Prim::kScatter
            ? broadcast_to(old.builder().integer(operands[1].dtype(), -1), operands[1].dims())
            : dynamic_slice(operands[0], {operands.begin() + 2, operands.end()},
                            operands[1].dims());
    operands[1] = select(allowed, operands[1], otherwise);
  } else {
    return {};
  }
  return old.builder().add(node.prim, node.types, operands, node.attributes, node.regions,
                           node.lists)[0];
}

}  // namespace

FragmentRef guard_partial_write(const Fragment& fragment, size_t parameter) {
  if (!fragment.graph) return nullptr;
  Builder builder;
  Values parameters;
  Values scalars;
  for (const TypeRef& type : fragment.parameters) parameters.push_back(builder.parameter(*type, 0));
  for (const DType dtype : fragment.scalars) scalars.push_back(builder.scalar(dtype, {}));
  Value allowed = builder.scalar(DType::kBool, {});

  Values results = builder.splice(*fragment.graph, parameters, scalars);
  if (!fragment.checks.empty()) {
    allowed = allowed & eq(reshape(narrow(results.back(), 0, 0, 1), {}), 0);
  }
  results[0] = held_back(results[0], parameters[parameter], allowed);
  if (!results[0]) return nullptr;
  return std::make_shared<const Fragment>(
      fragment.op_name, builder.finish(results, /*keep_parameters=*/true), fragment.checks);
}

FragmentRef copy_fragment(const Type& from, const Dims& to) {
  Builder builder;
  auto fragment = std::make_shared<Fragment>(
      "aten::copy_", builder.finish({reshape(builder.parameter(from, 0), to)}));
  fragment->operands = {from};
  return fragment;
}

}  // namespace torus::ir
