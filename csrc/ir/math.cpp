#include "ir/math.h"

#include <limits>
#include <numbers>

#include "ir/shape.h"

namespace torus::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Values aligned(const Operand& a, const Operand& b) {
  const Value x = a.beside(b);
  const Value y = b.beside(a);
  require(x.dtype() == y.dtype(), "expected one dtype, but got ", x.dtype(), " and ", y.dtype());
  const Dims dims = broadcast_dims(x.dims(), y.dims());
  return {broadcast_to(x, dims), broadcast_to(y, dims)};
}

// Plugins disagree about arithmetic on booleans, so say what PyTorch means.
Prim on_booleans(Prim prim) {
  if (prim == Prim::kAdd || prim == Prim::kMaximum) return Prim::kOr;
  if (prim == Prim::kMultiply || prim == Prim::kMinimum) return Prim::kAnd;
  require(prim == Prim::kAnd || prim == Prim::kOr || prim == Prim::kXor, name_of(prim),
          " is not defined on booleans");
  return prim;
}

bool is_host_scalar(Value x) { return x.node().prim == Prim::kScalar; }

Value raw_convert(Value x, DType dtype) {
  return x.builder().add(Prim::kConvert, {dtype, x.dims()}, {x});
}

Value part(Prim prim, Value x) {
  return x.builder().add(prim, {real_type(x.dtype()), x.dims()}, {x});
}

// The second term is what the sum has rounded away.
Value real_log1p(Value x) {
  const Value sum = 1 + x;
  const Value lost = (x - (sum - 1)) / sum;
  return select(eq(sum, 1), x, log(sum) + select(is_nan(lost), 0, lost));
}

/// `log(1 + excess)`, where that sum tends to `2 * x`, and may overflow before it gets there.
Value log_of_about_twice(Value x, Value excess) {
  const Value large = x > 0x1p28;
  return real_log1p(select(large, x - 1, excess)) + select(large, like(x, std::numbers::ln2), 0);
}

Value real_asinh(Value x) {
  const Value size = abs(x);
  const Value result = log_of_about_twice(size, size + x * x / (1 + sqrt(1 + x * x)));
  return select(eq(x, 0), x, select(x < 0, -result, result));
}

Value real_acosh(Value x) { return log_of_about_twice(x, x - 1 + sqrt(x - 1) * sqrt(x + 1)); }

Value real_atanh(Value x) { return (real_log1p(x) - real_log1p(-x)) * 0.5; }

}  // namespace

Value Operand::beside(const Operand& other) const {
  return value_ ? value_ : like(other.value_, number_);
}

Value unary(Prim prim, Value x) {
  // XLA's own log1p adds two products, and the loop around it decides which of them is rounded.
  if (is_float(x.dtype())) {
    if (prim == Prim::kLog1p) return real_log1p(x);
    if (prim == Prim::kAsinh) return real_asinh(x);
    if (prim == Prim::kAcosh) return real_acosh(x);
    if (prim == Prim::kAtanh) return real_atanh(x);
  }
  return x.builder().add(prim, x.type(), {x});
}

Value binary(Prim prim, const Operand& a, const Operand& b) {
  const Values operands = aligned(a, b);
  const Type& type = operands[0].type();
  const bool ordering = prim == Prim::kMaximum || prim == Prim::kMinimum;
  require(!ordering || !is_complex(type.dtype), "complex numbers have no order");
  return operands[0].builder().add(type.dtype == DType::kBool ? on_booleans(prim) : prim, type,
                                   operands);
}

Value compare(std::string_view direction, const Operand& a, const Operand& b) {
  const Values operands = aligned(a, b);
  require(direction == "EQ" || direction == "NE" || !is_complex(operands[0].dtype()),
          "complex numbers have no order");
  return operands[0].builder().add(
      Prim::kCompare, {DType::kBool, operands[0].dims()}, operands,
      str("comparison_direction = #stablehlo<comparison_direction ", direction, ">"));
}

Value select(Value condition, const Operand& a, const Operand& b) {
  require(condition.dtype() == DType::kBool, "expected a boolean mask");
  const Values choices = aligned(a, b);
  const Dims dims = broadcast_dims(condition.dims(), choices[0].dims());
  return condition.builder().add(Prim::kSelect, {choices[0].dtype(), dims},
                                 {broadcast_to(condition, dims), broadcast_to(choices[0], dims),
                                  broadcast_to(choices[1], dims)});
}

Value pow(const Operand& a, const Operand& b) {
  const Value base = a.beside(b);
  const Value power = binary(Prim::kPower, a, b);
  if (!is_complex(base.dtype())) return power;
  // The CPU's formula loses more digits than XLA's, but has other limits at 0, 1 and infinity.
  const Value exponent = b * log(base);
  const Value limit = select(eq(real(exponent), -kInfinity), 0, exp(exponent));
  return select(is_finite(abs(exponent)) & is_finite(abs(power)) & ne(abs(power), 0), power, limit);
}

Value convert(Value x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  if (is_host_scalar(x)) return x.builder().scalar(dtype, x.node().source);
  if (dtype == DType::kBool) return ne(x, 0);
  if (is_complex(dtype)) {
    return complex(convert(real(x), real_type(dtype)), convert(imag(x), real_type(dtype)));
  }
  if (is_complex(from)) return convert(real(x), dtype);
  // XLA saturates where PyTorch wraps around.
  if (is_float(from) && is_integer(dtype) && size_of(dtype) < 4) {
    return raw_convert(raw_convert(x, DType::kI32), dtype);
  }
  // PyTorch reaches the narrow floats by way of float32, which rounds twice.
  if (compute_type(dtype) != dtype) x = convert(x, DType::kF32);
  return raw_convert(x, dtype);
}

Value derive(Value scalar, DType dtype, double (*transform)(double)) {
  require(is_host_scalar(scalar) && scalar.node().source.transform == nullptr,
          "only a number from the caller can be transformed on the host");
  return scalar.builder().scalar(dtype,
                                 {.index = scalar.node().source.index, .transform = transform});
}

Value bitcast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Dims dims = x.dims();
  if (size_of(dtype) < size_of(x.dtype())) dims.push_back(size_of(x.dtype()) / size_of(dtype));
  if (size_of(dtype) > size_of(x.dtype())) dims.pop_back();
  return x.builder().add(Prim::kBitcast, {dtype, dims}, {x});
}

Value lowest(Builder& builder, DType dtype) {
  if (is_inexact(dtype)) return builder.constant(dtype, -kInfinity);
  return builder.integer(dtype, is_signed(dtype) ? int64_t{-1} << (8 * size_of(dtype) - 1) : 0);
}

Value highest(Builder& builder, DType dtype) {
  if (is_inexact(dtype)) return builder.constant(dtype, kInfinity);
  return builder.integer(dtype, is_signed(dtype) ? ~(int64_t{-1} << (8 * size_of(dtype) - 1)) : -1);
}

Value operator-(Value x) { return is_unsigned(x.dtype()) ? 0 - x : unary(Prim::kNegate, x); }

Value is_inf(Value x) {
  if (is_complex(x.dtype())) return is_inf(real(x)) | is_inf(imag(x));
  if (is_float(x.dtype())) return eq(abs(convert(x, compute_type(x.dtype()))), kInfinity);
  return broadcast_to(x.builder().integer(DType::kBool, 0), x.dims());
}

Value abs(Value x) {
  if (x.dtype() == DType::kBool || is_unsigned(x.dtype())) return x;
  return part(Prim::kAbs, x);
}

Value sign(Value x) {
  if (x.dtype() == DType::kBool) return x;
  if (!is_complex(x.dtype())) return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
  const Value size = abs(x);
  return select(eq(size, 0), 0, complex(real(x) / size, imag(x) / size));
}

Value sign_bit(Value x) {
  if (!is_float(x.dtype())) return x < 0;
  // Narrowing keeps the sign of zeros and NaNs, and a TPU cannot look at a float64's bits.
  return bitcast(convert(x, DType::kF32), DType::kI32) < 0;
}

Value complex(Value real, Value imag) {
  const Values parts = aligned(real, imag);
  require(real.dtype() == DType::kF32 || real.dtype() == DType::kF64,
          "there is no complex type of ", real.dtype());
  const DType dtype = real.dtype() == DType::kF32 ? DType::kC64 : DType::kC128;
  return real.builder().add(Prim::kComplex, {dtype, parts[0].dims()}, parts);
}

Value real(Value x) { return is_complex(x.dtype()) ? part(Prim::kReal, x) : x; }

Value imag(Value x) {
  return is_complex(x.dtype()) ? part(Prim::kImag, x) : broadcast_to(like(x, 0), x.dims());
}

Value conj(Value x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

}  // namespace torus::ir
