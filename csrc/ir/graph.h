#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/type.h"

namespace torus::ir {

// The primitives that are StableHLO or CHLO operations, with their names there.
#define TORUS_PRIMITIVES(X)                               \
  X(Abs, "stablehlo.abs")                                 \
  X(Acos, "chlo.acos")                                    \
  X(Acosh, "chlo.acosh")                                  \
  X(Add, "stablehlo.add")                                 \
  X(AllGather, "stablehlo.all_gather")                    \
  X(AllReduce, "stablehlo.all_reduce")                    \
  X(AllToAll, "stablehlo.all_to_all")                     \
  X(And, "stablehlo.and")                                 \
  X(Asin, "chlo.asin")                                    \
  X(Asinh, "chlo.asinh")                                  \
  X(Atan, "chlo.atan")                                    \
  X(Atan2, "stablehlo.atan2")                             \
  X(Atanh, "chlo.atanh")                                  \
  X(Barrier, "stablehlo.optimization_barrier")            \
  X(Bitcast, "stablehlo.bitcast_convert")                 \
  X(Broadcast, "stablehlo.broadcast_in_dim")              \
  X(Call, "func.call")                                    \
  X(Ceil, "stablehlo.ceil")                               \
  X(Cholesky, "stablehlo.cholesky")                       \
  X(CollectivePermute, "stablehlo.collective_permute")    \
  X(Compare, "stablehlo.compare")                         \
  X(Complex, "stablehlo.complex")                         \
  X(Concatenate, "stablehlo.concatenate")                 \
  X(Constant, "stablehlo.constant")                       \
  X(Convert, "stablehlo.convert")                         \
  X(Convolution, "stablehlo.convolution")                 \
  X(Cos, "stablehlo.cosine")                              \
  X(CustomCall, "stablehlo.custom_call")                  \
  X(Digamma, "chlo.digamma")                              \
  X(Divide, "stablehlo.divide")                           \
  X(Dot, "stablehlo.dot_general")                         \
  X(DynamicSlice, "stablehlo.dynamic_slice")              \
  X(DynamicUpdateSlice, "stablehlo.dynamic_update_slice") \
  X(Erf, "chlo.erf")                                      \
  X(Erfc, "chlo.erfc")                                    \
  X(ErfInv, "chlo.erf_inv")                               \
  X(Exp, "stablehlo.exponential")                         \
  X(Expm1, "stablehlo.exponential_minus_one")             \
  X(Fft, "stablehlo.fft")                                 \
  X(Floor, "stablehlo.floor")                             \
  X(Gather, "stablehlo.gather")                           \
  X(Imag, "stablehlo.imag")                               \
  X(Iota, "stablehlo.iota")                               \
  X(Lgamma, "chlo.lgamma")                                \
  X(Log, "stablehlo.log")                                 \
  X(Log1p, "stablehlo.log_plus_one")                      \
  X(Maximum, "stablehlo.maximum")                         \
  X(Minimum, "stablehlo.minimum")                         \
  X(Multiply, "stablehlo.multiply")                       \
  X(Negate, "stablehlo.negate")                           \
  X(NextAfter, "chlo.next_after")                         \
  X(Not, "stablehlo.not")                                 \
  X(Or, "stablehlo.or")                                   \
  X(Pad, "stablehlo.pad")                                 \
  X(Power, "stablehlo.power")                             \
  X(RandomBits, "stablehlo.rng_bit_generator")            \
  X(Real, "stablehlo.real")                               \
  X(Reduce, "stablehlo.reduce")                           \
  X(ReducePrecision, "stablehlo.reduce_precision")        \
  X(ReduceScatter, "stablehlo.reduce_scatter")            \
  X(ReduceWindow, "stablehlo.reduce_window")              \
  X(Remainder, "stablehlo.remainder")                     \
  X(ReplicaId, "stablehlo.replica_id")                    \
  X(Reshape, "stablehlo.reshape")                         \
  X(Reverse, "stablehlo.reverse")                         \
  X(Round, "stablehlo.round_nearest_even")                \
  X(Rsqrt, "stablehlo.rsqrt")                             \
  X(Scatter, "stablehlo.scatter")                         \
  X(Select, "stablehlo.select")                           \
  X(ShiftLeft, "stablehlo.shift_left")                    \
  X(ShiftRight, "stablehlo.shift_right_logical")          \
  X(ShiftRightSigned, "stablehlo.shift_right_arithmetic") \
  X(Sin, "stablehlo.sine")                                \
  X(Sinh, "chlo.sinh")                                    \
  X(Slice, "stablehlo.slice")                             \
  X(Sort, "stablehlo.sort")                               \
  X(Sqrt, "stablehlo.sqrt")                               \
  X(Subtract, "stablehlo.subtract")                       \
  X(Tan, "stablehlo.tan")                                 \
  X(Tanh, "stablehlo.tanh")                               \
  X(TopK, "chlo.top_k")                                   \
  X(Transpose, "stablehlo.transpose")                     \
  X(TriangularSolve, "stablehlo.triangular_solve")        \
  X(While, "stablehlo.while")                             \
  X(Xor, "stablehlo.xor")

enum class Prim : uint8_t {
#define TORUS_ENUMERATE(name, text) k##name,
  TORUS_PRIMITIVES(TORUS_ENUMERATE)
#undef TORUS_ENUMERATE
      kParameter,  ///< A tensor given at launch.
  kScalar,         ///< A number given at launch, which the host converts to the node's type.
};

std::string_view name_of(Prim prim);

/// Where a parameter or a scalar comes from. What `index` counts is the builder's caller's matter.
struct Source {
  int32_t index = 0;
  /// Applied on the host, in double precision. It may throw to refuse the number.
  double (*transform)(double) = nullptr;
  /// If set, these bits are the number. It is an argument only so that programs can be shared.
  std::optional<int64_t> literal;
};

struct Use {
  int32_t node = 0;
  int32_t result = 0;
  bool operator==(const Use&) const = default;
};

struct Graph;
using Regions = std::vector<std::shared_ptr<const Graph>>;

struct Node {
  Prim prim = Prim::kParameter;
  std::vector<Type> types;
  std::vector<Use> operands;
  /// In MLIR's syntax.
  std::string attributes;
  /// The same as numbers, for code that rewrites graphs. See the function that makes the node.
  std::vector<Dims> lists;
  Regions regions;
  Source source;
};

/// Nodes in an order in which each follows its operands.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Use> results;

  const Type& type_of(Use use) const { return nodes[use.node].types[use.result]; }
};

}  // namespace torus::ir
