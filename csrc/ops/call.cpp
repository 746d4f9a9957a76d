#include "ops/call.h"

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

Value Call::random_bits(const Dims& dims) {
  const Value key = builder.scalar(DType::kU64, {.index = kRandomSeed});
  Value counter = builder.scalar(DType::kU64, {.index = kRandomCounter});
  if (random_words_ > 0) counter = counter + builder.integer(DType::kU64, random_words_ / 4);
  random_words_ += (product(dims) + 3) / 4 * 4;
  return ir::random_bits(key, counter, dims);
}

}  // namespace torus::ops
