#include "aten/capture.h"

#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "aten/operator.h"
#include "aten/storage.h"
#include "engine/taint.h"
#include "ir/shape.h"

namespace torus::aten {
namespace {

thread_local Capture* open_capture = nullptr;

/// Reading a value of the subprogram raises this, should a tensor with one ever get out.
std::shared_ptr<const engine::Outcome> no_contents() {
  static const auto outcome = [] {
    const Error error(ErrorKind::kRuntime,
                      "this tensor is from inside a compiled branch or loop, and has no contents");
    const engine::FailureRef failure = engine::Failures().add(engine::Strand::current(), error);
    failure->episode->is_closed = true;
    return engine::Outcome::of({failure, /*is_lost=*/true});
  }();
  return outcome;
}

std::map<std::string, Operator>& control_flow_operators() {
  static auto& operators = *[] {
    auto* all = new std::map<std::string, Operator>();
    for (const ops::Lowering& lowering : ops::control_flow_lowerings().lowerings()) {
      const c10::OperatorHandle op =
          c10::Dispatcher::singleton().findSchemaOrThrow(("_torus::" + lowering.names).c_str(), "");
      all->try_emplace(lowering.names, Binding(op, op, lowering));
    }
    return all;
  }();
  return operators;
}

}  // namespace

void refuse_capture() {
  open_capture->refused_ = true;
  TORCH_CHECK(false, "This cannot be part of a branch or a loop on the device.");
}

Capture::Capture() : outer_(std::exchange(open_capture, this)) {}

Capture::~Capture() { open_capture = outer_; }

Capture* Capture::current() { return open_capture; }

at::Tensor Capture::parameter(const at::Tensor& example) {
  at::Tensor tensor = at::empty_like(example);
  const ops::View view = view_of(tensor);
  const ir::Value given = builder_.parameter({view.dtype, view.sizes}, 0);
  if (view.elements() == 0) return tensor;
  const ir::Value stored = ops::Access(view, view.stored_type()).write(given, {}, given);
  const auto value = std::make_shared<engine::Value>(std::make_shared<const Type>(stored.type()));
  value->outcome = no_contents();
  contents_of(tensor).set(engine::Hold(value));
  values_[value] = stored;
  parameters_.emplace_back(tensor, value);
  return tensor;
}

ir::Value Capture::lookup(const engine::ValueRef& value) {
  if (const auto found = values_.find(value); found != values_.end()) return found->second;
  const std::optional<engine::Scalar>& fill = value->fill();
  if (!fill) refuse_capture();
  return ir::broadcast_to(builder_.from_bits(fill->dtype, fill->bits), value->type()->dims);
}

void Capture::add(const engine::Op& op, const ir::Graph& graph) {
  ir::Values arguments;
  ir::Values scalars;
  for (const engine::Hold& input : op.inputs) arguments.push_back(lookup(input.ref()));
  for (const engine::Scalar& scalar : op.scalars) {
    scalars.push_back(builder_.from_bits(scalar.dtype, scalar.bits));
  }
  const ir::Values results = builder_.splice(graph, arguments, scalars);
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    op.outputs[i]->outcome = no_contents();
    values_[op.outputs[i]] = results[i];
  }
  if (op.fragment->checks.empty()) return;
  status_ = ops::FirstFailure::merge(status_ ? status_ : ops::FirstFailure::none(builder_),
                                     results.back(), failures_.add(op.fragment->checks));
}

ops::Subprogram Capture::finish(const std::vector<at::Tensor>& results) {
  for (const auto& [tensor, value] : parameters_) {
    if (value_of(tensor).ref() != value) refuse_capture();
  }
  ir::Values values;
  for (const at::Tensor& result : results) {
    if (!result.defined() || !on_device(result)) refuse_capture();
    const ir::Value stored = lookup(value_of(result).ref());
    values.push_back(ops::Access(view_of(result), stored.type()).read(stored, {}));
  }
  if (status_) values.push_back(status_);
  return {builder_.finish(values, /*keep_parameters=*/true), failures_.checks()};
}

std::vector<at::Tensor> call_control_flow(const std::string& name,
                                          const std::vector<at::Tensor>& tensors,
                                          const Dims& numbers) {
  std::vector<c10::IValue> arguments{tensors};
  arguments.insert(arguments.end(), numbers.begin(), numbers.end());
  const Operator::Results results = control_flow_operators().at(name).call(arguments);
  return {results.begin(), results.end()};
}

// They have no kernels: the schemas only describe the arguments to `Operator`.
TORCH_LIBRARY(_torus, m) {
  m.def("cond(Tensor[] tensors, int if_true, int if_false) -> Tensor[]");
  m.def("while_loop(Tensor[] tensors, int carried, int condition, int step) -> Tensor[]");
  m.def("scan(Tensor[] tensors, int carried, int scanned, int step) -> Tensor[]");
}

}  // namespace torus::aten
