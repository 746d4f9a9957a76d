#include "ops/call.h"

#include <algorithm>

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::ops {

using namespace ir;

Precision Call::precision_for(DType dtype) const {
  if (real_type(dtype) == DType::kF32) return float32_precision;
  return dtype == DType::kBF16 ? Precision::kDefault : Precision::kHighest;
}

void Call::check(Value failed, ErrorKind kind, std::string message, Value witnesses) {
  if (failed.elements() == 0) return;
  checks_.push_back({kind, std::move(message)});

  Value witness = builder.integer(DType::kI64, 0);
  if (witnesses) {
    const Value offenders = select(failed, witnesses, lowest(builder, witnesses.dtype()));
    witness =
        convert(reduce(Prim::kMaximum, offenders, axes_between(0, failed.rank())), DType::kI64);
  }
  const Value number = select(any(failed), builder.integer(DType::kI64, std::ssize(checks_)), 0);
  const Value status = concatenate({reshape(number, {1}), reshape(witness, {1})}, 0);
  status_ = status_ ? select(ne(narrow(status_, 0, 0, 1), 0), status_, status) : status;
}

size_t Call::position_of(Value argument) const {
  const auto found = std::ranges::find_if(
      arguments_, [&](const Tensor& tensor) { return tensor.contents.use() == argument.use(); });
  require(found != arguments_.end(), "expected a tensor on the device");
  return found - arguments_.begin();
}

bool Call::repeats_along(Value argument, int64_t axis) const {
  return std::ranges::any_of(arguments_, [&](const Tensor& tensor) {
    return tensor.contents.use() == argument.use() && tensor.view.sizes[axis] > 1 &&
           tensor.view.strides[axis] == 0;
  });
}

Value Call::with_strides(Value result, Dims strides) {
  strides_.emplace_back(result, std::move(strides));
  return result;
}

void Call::overwrite(Value argument, Value contents) {
  arguments_[position_of(argument)].new_contents =
      broadcast_to(convert(contents, argument.dtype()), argument.dims());
}

Value Call::random_bits(const Dims& dims, Value round) {
  const Value key = builder.scalar(DType::kU64, {.index = kRandomSeed});
  Value counter = builder.scalar(DType::kU64, {.index = kRandomBase});
  counter = counter + builder.scalar(DType::kU64, {.index = kRandomStep});
  if (random_words_ > 0) counter = counter + builder.integer(DType::kU64, random_words_ / 4);
  random_words_ += (product(dims) + 3) / 4 * 4;
  return ir::random_bits(key, counter, round ? convert(round, DType::kU64) : like(key, 0), dims);
}

}  // namespace torus::ops
