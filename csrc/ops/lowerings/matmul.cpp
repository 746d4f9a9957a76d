// Matrix products.

#include "ops/lowerings/common.h"

namespace torus::ops {
namespace {

/// `a @ b`, not yet rounded to a narrow float.
Value wide_product(Call& call, Value a, Value b, int64_t rank) {
  require(a.rank() == rank && b.rank() == rank, "expected ", rank, "-d tensors");
  require(a.dtype() != DType::kBool && (!is_float(a.dtype()) || size_of(a.dtype()) > 1),
          "no product of ", a.dtype());
  // The matrix product also checks the shapes, and is pruned if it goes unused.
  const Value result = matmul(a, b, compute_type(a.dtype()), call.precision_for(a.dtype()));
  if (!is_integer(a.dtype()) || size_of(a.dtype()) < 8) return result;

  // The TPU compiler has no 64-bit integer dot.
  const Dims dims = joined(a.dims(), {b.dim(-1)});
  return sum(broadcast(a, dims, other_axes(rank + 1, {rank})) *
                 broadcast(b, dims, other_axes(rank + 1, {rank - 2})),
             {rank - 1});
}

Value scaled_sum(Value addend, Value product, Factor beta, Factor alpha, DType dtype) {
  require(addend.dtype() == dtype, "expected tensors of one dtype");
  Value scaled = beta.times(convert(broadcast_to(addend, product.dims()), product.dtype()));
  // With a beta of 0 the addend is ignored, NaNs included.
  if (beta.value) scaled = select(eq(convert(beta.value, product.dtype()), 0), 0, scaled);
  return convert(alpha.times(product) + scaled, dtype);
}

Value as_column(Value vector) {
  require(vector.rank() == 1, "expected a vector");
  return reshape(vector, {vector.dim(0), 1});
}

auto product_of(int64_t rank) {
  return [rank](Call& call, Value a, Value b) {
    return convert(wide_product(call, a, b, rank), a.dtype());
  };
}

auto sum_with_product_of(int64_t rank) {
  return [rank](Call& call, Value addend, Value a, Value b, Factor beta, Factor alpha) {
    return scaled_sum(addend, wide_product(call, a, b, rank), beta, alpha, a.dtype());
  };
}

Value times_vector(Call& call, Value matrix, Value vector) {
  return flatten(wide_product(call, matrix, as_column(vector), 2));
}

TORUS_LOWERINGS(ops) {
  ops.add("mm", product_of(2)).contraction().complex();
  ops.add("bmm", product_of(3)).contraction().complex();
  ops.add("addmm", sum_with_product_of(2)).contraction().complex();
  ops.add("baddbmm", sum_with_product_of(3)).contraction().complex();
  ops.add("mv",
          [](Call& call, Value matrix, Value vector) {
            return convert(times_vector(call, matrix, vector), matrix.dtype());
          })
      .contraction()
      .complex();
  ops.add("addmv",
          [](Call& call, Value addend, Value matrix, Value vector, Factor beta, Factor alpha) {
            return scaled_sum(addend, times_vector(call, matrix, vector), beta, alpha,
                              matrix.dtype());
          })
      .contraction()
      .complex();
  ops.add("dot",
          [](Call& call, Value a, Value b) {
            const Value row = transpose(as_column(a), {1, 0});
            return convert(reshape(times_vector(call, row, b), {}), a.dtype());
          })
      .contraction()
      .complex();
}

}  // namespace
}  // namespace torus::ops
