#pragma once

#include <string>
#include <variant>
#include <vector>

#include "ir/builder.h"
#include "ir/fragment.h"
#include "ir/reduce.h"
#include "ops/view.h"

namespace torus::ops {

using ir::Value;
using ir::Values;

/// A valid call that a lowering has no program for. It runs on the CPU, as a counted fallback.
class Unsupported : public std::exception {};

inline void supported_if(bool condition) {
  if (!condition) throw Unsupported();
}

/// A bool, int or float that is part of the signature: each value gets a program of its own.
struct Number {
  double real = 0;
  int64_t integer = 0;
  bool integral = true;
};

/// None, a tensor or run-time scalar, a list of tensors, or a static argument.
using Argument = std::variant<std::monostate, Value, Values, Number, Dims, std::vector<double>,
                              std::string, DType>;

// The values of `ir::Source::index`, besides the position of an argument.
constexpr int32_t kRandomSeed = -1;
/// These two add up to the generator's counter.
constexpr int32_t kRandomBase = -2;
constexpr int32_t kRandomStep = -3;
constexpr int32_t offset_source(int32_t tensor) { return -4 - tensor; }
constexpr int32_t tensor_of_offset(int32_t source) { return -4 - source; }

/// What a lowering may need besides its arguments.
class Call {
 public:
  ir::Builder builder;
  DType default_float = DType::kF32;
  /// For a pointwise op, what its result will be converted to.
  DType result_dtype = DType::kF32;
  /// For a `kCommon` or `promoting` op, its operands' promoted dtype.
  DType common_dtype = DType::kF32;
  ir::Precision float32_precision = ir::Precision::kDefault;
  bool is_in_backward = false;
  /// Whether an operand is padded. A form that suits only some sizes would then cost a compile.
  bool sizes_change = false;
  /// For a lowering whose products are all in a loop: about how often that runs.
  int64_t product_rounds = 0;
  /// For each result, the position of a tensor whose buffer it may take once nothing else holds
  /// that, or -1.
  Dims donors;

  ir::Precision precision_for(DType dtype) const;

  /// Raises `message` by the next host read if any of `failed` is true. A `{}` in it becomes one of
  /// `witnesses` at which the check failed.
  void check(Value failed, ErrorKind kind, std::string message, Value witnesses = {});
  const std::vector<ir::Check>& checks() const { return checks_; }
  Value status() const { return status_; }

  /// How one of the call's tensors is laid out.
  const View& view_of(Value argument) const { return arguments_.at(position_of(argument)).view; }
  /// Whether `argument` is one of the call's tensors, and was expanded along `axis`.
  bool repeats_along(Value argument, int64_t axis) const;
  /// Returns `result`, which will get these dense strides whatever the lowering's layout.
  Value with_strides(Value result, Dims strides);
  /// Replaces the contents of one of the call's tensors, besides returning the results.
  void overwrite(Value argument, Value contents);

  /// Fresh uniform uint32 values from the call's generator. A loop gives the number of its `round`.
  Value random_bits(const Dims& dims, Value round = {});
  /// How far the call advances the generator's offset: a multiple of four.
  int64_t random_words() const { return random_words_; }

 private:
  friend class Tracer;
  struct Tensor {
    Value stored;
    Value offset;
    Value contents;
    View view;
    Value new_contents;
  };

  size_t position_of(Value argument) const;

  std::vector<Tensor> arguments_;
  std::vector<std::pair<Value, Dims>> strides_;
  std::vector<ir::Check> checks_;
  Value status_;
  int64_t random_words_ = 0;
};

}  // namespace torus::ops
