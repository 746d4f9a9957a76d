#include "base/type.h"

#include <array>
#include <functional>
#include <numeric>
#include <ostream>

namespace torus {
namespace {

struct Element {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<Element, 17> kElements{{
    {"i1", 1},
    {"i8", 1},
    {"i16", 2},
    {"i32", 4},
    {"i64", 8},
    {"ui8", 1},
    {"ui16", 2},
    {"ui32", 4},
    {"ui64", 8},
    {"f8E4M3FN", 1},
    {"f8E5M2", 1},
    {"f16", 2},
    {"bf16", 2},
    {"f32", 4},
    {"f64", 8},
    {"complex<f32>", 8},
    {"complex<f64>", 16},
}};

}  // namespace

int64_t size_of(DType dtype) { return kElements[static_cast<size_t>(dtype)].size; }

std::string_view name_of(DType dtype) { return kElements[static_cast<size_t>(dtype)].name; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

int64_t product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

std::ostream& operator<<(std::ostream& out, const Type& type) {
  out << "tensor<";
  for (const int64_t size : type.dims) out << size << 'x';
  return out << type.dtype << '>';
}

}  // namespace torus
