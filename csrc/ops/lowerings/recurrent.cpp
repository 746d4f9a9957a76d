// The cells that PyTorch's LSTM and GRU call on an accelerator. They have no CPU kernel.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// One of `count` equal groups of columns.
Value part(Value x, int64_t index, int64_t count) {
  return narrow(x, 1, index * (x.dim(1) / count), x.dim(1) / count);
}

Value with_bias(Value gates, Value bias) {
  return bias ? widen(gates) + widen(bias) : widen(gates);
}

void require_gates(Value input, Value hidden, Value state, int64_t count) {
  require_same_dtype({input, hidden, state});
  require(state.rank() == 2 && input.dims() == Dims{state.dim(0), count * state.dim(1)} &&
              hidden.dims() == input.dims(),
          "the gates do not match the state");
}

Values rounded(Values results, DType dtype) {
  for (Value& result : results) result = result ? convert(result, dtype) : result;
  return results;
}

/// The last result keeps the four gates for backward.
Values lstm(Value input, Value hidden, Value cell, Value input_bias, Value hidden_bias) {
  require_gates(input, hidden, cell, 4);
  const Value gates = with_bias(input, input_bias) + with_bias(hidden, hidden_bias);
  const Value in = sigmoid(part(gates, 0, 4));
  const Value forget = sigmoid(part(gates, 1, 4));
  const Value candidate = tanh(part(gates, 2, 4));
  const Value out = sigmoid(part(gates, 3, 4));
  const Value next = forget * widen(cell) + in * candidate;
  return rounded({out * tanh(next), next, concatenate({in, forget, candidate, out}, 1)},
                 cell.dtype());
}

Values lstm_backward(Value hidden_grad, Value cell_grad, Value cell, Value next, Value kept,
                     bool has_bias) {
  if (!hidden_grad && !cell_grad) return Values(3);
  const Value gates = widen(kept);
  const Value in = part(gates, 0, 4);
  const Value forget = part(gates, 1, 4);
  const Value candidate = part(gates, 2, 4);
  const Value out = part(gates, 3, 4);
  const Value squashed = tanh(widen(next));
  const Value dh = hidden_grad ? widen(hidden_grad) : like(gates, 0);
  const Value dc =
      (cell_grad ? widen(cell_grad) : like(gates, 0)) + dh * out * (1 - squashed * squashed);
  const Value grads =
      concatenate({dc * candidate * in * (1 - in), dc * widen(cell) * forget * (1 - forget),
                   dc * in * (1 - candidate * candidate), dh * squashed * out * (1 - out)},
                  1);
  return rounded({grads, dc * forget, has_bias ? sum(grads, {0}) : Value()}, cell.dtype());
}

/// The last result keeps five tensors for backward.
Values gru(Value input, Value hidden, Value state, Value input_bias, Value hidden_bias) {
  require_gates(input, hidden, state, 3);
  const Value x = with_bias(input, input_bias);
  const Value h = with_bias(hidden, hidden_bias);
  const Value reset = sigmoid(part(x, 0, 3) + part(h, 0, 3));
  const Value update = sigmoid(part(x, 1, 3) + part(h, 1, 3));
  const Value candidate = tanh(part(x, 2, 3) + reset * part(h, 2, 3));
  return rounded({candidate + update * (widen(state) - candidate),
                  concatenate({reset, update, candidate, widen(state), part(h, 2, 3)}, 1)},
                 state.dtype());
}

Values gru_backward(Value grad, Value kept, bool has_bias) {
  const Value g = widen(grad);
  const Value saved = widen(kept);
  const Value reset = part(saved, 0, 5);
  const Value update = part(saved, 1, 5);
  const Value candidate = part(saved, 2, 5);
  const Value d_candidate = g * (1 - update) * (1 - candidate * candidate);
  const Value d_update = g * (part(saved, 3, 5) - candidate) * update * (1 - update);
  const Value d_reset = d_candidate * part(saved, 4, 5) * reset * (1 - reset);
  const Value dx = concatenate({d_reset, d_update, d_candidate}, 1);
  const Value dh = concatenate({d_reset, d_update, d_candidate * reset}, 1);
  return rounded(
      {dx, dh, g * update, has_bias ? sum(dx, {0}) : Value(), has_bias ? sum(dh, {0}) : Value()},
      grad.dtype());
}

TORUS_LOWERINGS(ops) {
  ops.add("_thnn_fused_lstm_cell", lstm);
  ops.add("_thnn_fused_lstm_cell_backward_impl", lstm_backward);
  ops.add("_thnn_fused_gru_cell", gru);
  ops.add("_thnn_fused_gru_cell_backward", gru_backward);
}

}  // namespace
}  // namespace torus::ops
