#pragma once

// How an op is defined: `docs/adding-an-op.md` is the guide.

#include <deque>
#include <functional>
#include <optional>
#include <utility>

#include "ir/math.h"
#include "ops/call.h"

namespace torus::ops {

/// An argument of a pointwise op that keeps its own dtype, such as a mask.
struct Unconverted : Value {};

/// An argument of a pointwise op that, if it is a single number, is not rounded to a narrow float
/// on its way to float32. The CPU's kernels differ in this.
struct Unrounded : Value {};

/// A run-time multiplier such as `alpha`, which costs nothing when it is left at the integer 1.
struct Factor {
  Value value;
  Value times(Value x) const { return value ? x * ir::convert(value, x.dtype()) : x; }
};

/// Rounds to `narrow` and then widens. Two `convert`s would cast a host scalar straight to `wide`.
Value convert_through(Value x, DType narrow, DType wide);

/// How a scalar reaches a lowering. It follows from the type of the lowering's parameter.
enum class Passing : uint8_t { kStatic, kData, kUnconverted, kUnrounded, kFactor };

/// The dtype that a pointwise op's operands are converted to.
enum class Pointwise : uint8_t {
  kNo,
  kArithmetic,  ///< The result's, or float32 if that is a narrower float.
  kExact,       ///< The result's. For ops that round nothing.
  kCommon,      ///< The operands' promoted dtype. For ops whose result is of another kind.
};

/// Where the results of an op that is not pointwise get their strides.
enum class Layout : uint8_t {
  kContiguous,
  kLikeInput,          ///< The order of axes of the first tensor.
  kChannelsLastIfAny,  ///< If any of the lowering's `format_sources` is.
  kChannelsLastIfAll,
};

struct Lowering {
  /// Overloads as ATen names them, separated by spaces: "add.Tensor add.Scalar".
  std::string names;
  std::vector<Passing> passing;
  std::function<Values(Call&, const std::vector<Argument>&)> lower;
  Pointwise pointwise = Pointwise::kNo;

  bool takes_complex = false;
  bool uses_precision = false;
  bool is_convolution = false;
  bool has_own_kernel = false;
  bool allows_overlap = false;
  bool out_sets_dtype = false;
  bool out_may_cast = false;
  bool out_is_contiguous = false;
  bool promotes = false;
  bool forbids_overlap = false;
  bool splits_lists = false;
  bool cpu_checks_numbers = false;
  Layout layout = Layout::kContiguous;
  /// Positions among the tensors.
  std::vector<int32_t> format_sources;

  /// Without this, a call with a complex operand falls back.
  Lowering& complex() { return set(takes_complex); }
  /// The float32 matmul precision is part of the signature.
  Lowering& contraction() { return set(uses_precision); }
  /// As `contraction`, with the precision of convolutions.
  Lowering& convolution() { return set(is_convolution).contraction(); }
  /// The aten layer has a kernel of its own in front of it.
  Lowering& wrapped() { return set(has_own_kernel); }
  /// It may write to a tensor whose elements overlap.
  Lowering& overlapping() { return set(allows_overlap); }
  /// In the `out=` form, `dtype` defaults to that of `out`.
  Lowering& typed_by_out() { return set(out_sets_dtype); }
  /// In the `out=` form, `out` may be of a wider kind than the result.
  Lowering& casting_out() { return set(out_may_cast); }
  /// An `out` that is resized becomes contiguous, whatever the strides of the result.
  Lowering& contiguous_out() { return set(out_is_contiguous); }
  /// Takes `casting_out` away from a pointwise op.
  Lowering& exact_out() {
    out_may_cast = false;
    return *this;
  }
  /// It uses `Call::common_dtype`.
  Lowering& promoting() { return set(promotes); }
  /// As on the CPU, the tensor that it writes to may share no memory with an operand.
  Lowering& exclusive() { return set(forbids_overlap); }
  /// It is called once for each position in its lists of tensors, with lists of one.
  Lowering& per_tensor() { return set(splits_lists); }
  /// At each call, the CPU's kernel checks the run-time numbers on tensors with no elements.
  Lowering& rehearsed() { return set(cpu_checks_numbers); }
  Lowering& laid_out(Layout rule) {
    layout = rule;
    return *this;
  }
  Lowering& channels_last_like(std::vector<int32_t> tensors) {
    format_sources = std::move(tensors);
    return laid_out(Layout::kChannelsLastIfAny);
  }

 private:
  Lowering& set(bool& trait) {
    trait = true;
    return *this;
  }
};

namespace detail {

template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
constexpr Passing passing_of() {
  if (std::is_same_v<T, Value>) return Passing::kData;
  if (std::is_same_v<T, Unconverted>) return Passing::kUnconverted;
  if (std::is_same_v<T, Unrounded>) return Passing::kUnrounded;
  return std::is_same_v<T, Factor> ? Passing::kFactor : Passing::kStatic;
}

template <class T>
T unpack(const Argument& argument) {
  const bool none = std::holds_alternative<std::monostate>(argument);
  if constexpr (kIsOptional<T>) {
    return none ? T() : T(unpack<typename T::value_type>(argument));
  } else if constexpr (passing_of<T>() != Passing::kStatic) {
    return T{none ? Value() : std::get<Value>(argument)};
  } else if constexpr (std::is_same_v<T, bool>) {
    return std::get<Number>(argument).real != 0;
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return std::get<Number>(argument).integer;
  } else if constexpr (std::is_same_v<T, double>) {
    return std::get<Number>(argument).real;
  } else {
    return std::get<T>(argument);
  }
}

inline Values as_results(Value value) { return {value}; }
inline Values as_results(Values values) { return values; }

template <class... Parameters, class Function>
Lowering bind(Function function) {
  return {.passing = {passing_of<std::decay_t<Parameters>>()...},
          .lower = [function](Call& call, const std::vector<Argument>& arguments) {
            return [&]<size_t... I>(std::index_sequence<I...>) {
              return as_results(function(call, unpack<std::decay_t<Parameters>>(arguments[I])...));
            }(std::index_sequence_for<Parameters...>());
          }};
}

template <class Result, class... Parameters>
Lowering lowering_of(const std::function<Result(Call&, Parameters...)>& function) {
  return bind<Parameters...>(function);
}

template <class Result, class... Parameters>
Lowering lowering_of(const std::function<Result(Parameters...)>& function) {
  return bind<Parameters...>(
      [function](Call& /*call*/, const auto&... arguments) { return function(arguments...); });
}

}  // namespace detail

class Registry {
 public:
  static Registry& global();
  const std::deque<Lowering>& lowerings() const { return lowerings_; }

  /// `function` takes an optional `Call&`, then the schema's arguments in order, less the generator
  /// and the tensor options other than `dtype`.
  template <class Function>
  Lowering& add(std::string names, Function function) {
    lowerings_.push_back(detail::lowering_of(std::function(std::move(function))));
    lowerings_.back().names = std::move(names);
    return lowerings_.back();
  }

  /// PyTorch's own kernel decides the result's dtype and which dtypes are errors. `function` gets
  /// its `Value`s converted, and its result is broadcast and converted in turn.
  template <class Function>
  Lowering& pointwise(std::string names, Function function,
                      Pointwise kind = Pointwise::kArithmetic) {
    Lowering& lowering = add(std::move(names), std::move(function));
    lowering.pointwise = kind;
    return lowering.casting_out();
  }

 private:
  std::deque<Lowering> lowerings_;
};

/// Opens a block that runs at load time, with the registry as `registry`.
#define TORUS_LOWERINGS(registry) TORUS_LOWERINGS_NUMBERED(registry, __COUNTER__)
// The files may be compiled as one, so each block has a number. This step expands it.
#define TORUS_LOWERINGS_NUMBERED(registry, number) TORUS_LOWERINGS_NAMED(registry, number)
#define TORUS_LOWERINGS_NAMED(registry, number)                                             \
  void register_lowerings_##number(Registry&);                                              \
  const bool kRegistered##number = (register_lowerings_##number(Registry::global()), true); \
  void register_lowerings_##number(Registry&(registry))

}  // namespace torus::ops
