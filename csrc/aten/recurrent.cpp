// PyTorch's LSTM and GRU call fused cells on an accelerator, and those have no forward derivative.
// Where an argument has a tangent, a cell is made of ops that do.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include <algorithm>

namespace torus::aten {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

std::vector<at::Tensor> gates_of(const c10::IValue& gates, const c10::IValue& bias, int64_t count) {
  const bool has_bias = bias.isTensor() && bias.toTensor().defined();
  return (has_bias ? gates.toTensor().add(bias.toTensor()) : gates.toTensor()).chunk(count, 1);
}

// The last result of each is what the fused cell keeps for backward, which an outer transform of
// `torch.func` may still call.
torch::jit::Stack unfused_lstm(Arguments arguments) {
  const auto x = gates_of(arguments[0], arguments[3], 4);
  const auto h = gates_of(arguments[1], arguments[4], 4);
  const at::Tensor in = x[0].add(h[0]).sigmoid();
  const at::Tensor forget = x[1].add(h[1]).sigmoid();
  const at::Tensor candidate = x[2].add(h[2]).tanh();
  const at::Tensor out = x[3].add(h[3]).sigmoid();
  const at::Tensor next = forget.mul(arguments[2].toTensor()).add(in.mul(candidate));
  return {out.mul(next.tanh()), next, at::cat({in, forget, candidate, out}, 1)};
}

torch::jit::Stack unfused_gru(Arguments arguments) {
  const auto x = gates_of(arguments[0], arguments[3], 3);
  const auto h = gates_of(arguments[1], arguments[4], 3);
  const at::Tensor& state = arguments[2].toTensor();
  const at::Tensor reset = x[0].add(h[0]).sigmoid();
  const at::Tensor update = x[1].add(h[1]).sigmoid();
  const at::Tensor candidate = x[2].add(reset.mul(h[2])).tanh();
  return {candidate.add(update.mul(state.sub(candidate))),
          at::cat({reset, update, candidate, state, h[2]}, 1)};
}

bool has_tangent(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined() &&
         argument.toTensor()._fw_grad(/*level=*/0).defined();
}

template <torch::jit::Stack (*Unfused)(Arguments)>
void recurrent_cell(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  if (std::ranges::none_of(torch::jit::last(*stack, count), has_tangent)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  std::ranges::move(Unfused(torch::jit::pop(*stack, count)), std::back_inserter(*stack));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_thnn_fused_lstm_cell",
         torch::CppFunction::makeFromBoxedFunction<&recurrent_cell<unfused_lstm>>());
  m.impl("_thnn_fused_gru_cell",
         torch::CppFunction::makeFromBoxedFunction<&recurrent_cell<unfused_gru>>());
}

}  // namespace torus::aten
