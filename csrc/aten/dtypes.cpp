#include "aten/dtypes.h"

#include <c10/util/TypeCast.h>

namespace torus::aten {

#define TORUS_DTYPES(X)     \
  X(kBool, Bool)            \
  X(kI8, Char)              \
  X(kI16, Short)            \
  X(kI32, Int)              \
  X(kI64, Long)             \
  X(kU8, Byte)              \
  X(kU16, UInt16)           \
  X(kU32, UInt32)           \
  X(kU64, UInt64)           \
  X(kF8E4M3, Float8_e4m3fn) \
  X(kF8E5M2, Float8_e5m2)   \
  X(kF16, Half)             \
  X(kBF16, BFloat16)        \
  X(kF32, Float)            \
  X(kF64, Double)           \
  X(kC64, ComplexFloat)     \
  X(kC128, ComplexDouble)

namespace {

std::optional<DType> find_dtype(c10::ScalarType type) {
  switch (type) {
#define TORUS_CASE(ours, theirs) \
  case c10::ScalarType::theirs:  \
    return DType::ours;
    TORUS_DTYPES(TORUS_CASE)
#undef TORUS_CASE
    default:
      return std::nullopt;
  }
}

template <class T>
T cast(const c10::Scalar& number) {
  if (number.isFloatingPoint()) return c10::convert<T>(number.toDouble());
  if (number.isComplex()) return c10::convert<T>(number.toComplexDouble());
  if (number.type() == c10::ScalarType::UInt64) return c10::convert<T>(number.toUInt64());
  return c10::convert<T>(number.toLong());
}

}  // namespace

bool has_dtype(c10::ScalarType type) { return find_dtype(type).has_value(); }

DType dtype_of(c10::ScalarType type) {
  if (const std::optional<DType> dtype = find_dtype(type)) return *dtype;
  C10_THROW_ERROR(TypeError, c10::str("The TPU has no dtype ", type, "."));
}

c10::ScalarType scalar_type_of(DType dtype) {
  switch (dtype) {
#define TORUS_CASE(ours, theirs) \
  case DType::ours:              \
    return c10::ScalarType::theirs;
    TORUS_DTYPES(TORUS_CASE)
#undef TORUS_CASE
  }
  return c10::ScalarType::Undefined;
}

bool fits(const c10::Scalar& number, c10::ScalarType dtype) {
  const c10::complex<double> parts = number.toComplexDouble();
  if (number.isComplex() && !c10::isComplexType(dtype)) return false;
  if (parts.real() < 0 && !c10::isSignedType(dtype)) return false;
  switch (dtype) {
#define TORUS_CASE(ours, theirs) \
  case c10::ScalarType::theirs:  \
    return !c10::overflows<c10::impl::ScalarTypeToCPPTypeT<c10::ScalarType::theirs>>(parts);
    TORUS_DTYPES(TORUS_CASE)
#undef TORUS_CASE
    default:
      return false;
  }
}

engine::Scalar to_device_scalar(const c10::Scalar& number, DType dtype) {
  switch (dtype) {
#define TORUS_CASE(ours, theirs) \
  case DType::ours:              \
    return engine::Scalar::of(   \
        dtype, cast<c10::impl::ScalarTypeToCPPTypeT<c10::ScalarType::theirs>>(number));
    TORUS_DTYPES(TORUS_CASE)
#undef TORUS_CASE
  }
  return {};
}

}  // namespace torus::aten
