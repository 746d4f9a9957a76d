#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string_view>
#include <vector>

namespace torus {

enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF8E4M3,
  kF8E5M2,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
};

int64_t size_of(DType dtype);
/// The element type as StableHLO spells it.
std::string_view name_of(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

constexpr bool is_signed(DType t) { return t >= DType::kI8 && t <= DType::kI64; }
constexpr bool is_unsigned(DType t) { return t >= DType::kU8 && t <= DType::kU64; }
constexpr bool is_integer(DType t) { return is_signed(t) || is_unsigned(t); }
constexpr bool is_float(DType t) { return t >= DType::kF8E4M3 && t <= DType::kF64; }
constexpr bool is_complex(DType t) { return t >= DType::kC64; }
constexpr bool is_inexact(DType t) { return is_float(t) || is_complex(t); }

/// The type of a complex number's parts; any other type itself.
constexpr DType real_type(DType t) {
  if (!is_complex(t)) return t;
  return t == DType::kC64 ? DType::kF32 : DType::kF64;
}

/// The type that arithmetic is done in: float32 for the narrower floats.
constexpr DType compute_type(DType t) { return is_float(t) && t < DType::kF32 ? DType::kF32 : t; }

using Dims = std::vector<int64_t>;

int64_t product(const Dims& dims);

struct Type {
  DType dtype = DType::kF32;
  Dims dims;

  int64_t elements() const { return product(dims); }
  int64_t bytes() const { return elements() * size_of(dtype); }
  bool operator==(const Type&) const = default;
};

using TypeRef = std::shared_ptr<const Type>;

/// Prints the StableHLO type, as in `tensor<2x3xf32>`.
std::ostream& operator<<(std::ostream& out, const Type& type);

}  // namespace torus
