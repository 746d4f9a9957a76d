#pragma once

#include "ops/lowering.h"
#include "ops/recipe.h"

namespace torus::ops {

/// Runs a lowering on one signature, and wraps it in the reads and writes of the call's views.
class Tracer {
 public:
  struct Request {
    std::string op_name;
    /// Whether the result goes into the first tensor.
    bool in_place = false;
    /// Whether making a NaN out of operands that have none is an error.
    bool check_nans = false;
    // For pointwise ops, as PyTorch decides them.
    DType result_dtype = DType::kF32;
    DType common_dtype = DType::kF32;
  };

  Call& call() { return call_; }
  Value tensor(Access access);
  /// The number at `position` among the call's arguments.
  Value scalar(DType dtype, int32_t position);

  /// Throws Unsupported, or an Error if the arguments make no sense.
  Recipe trace(const Lowering& lowering, std::vector<Argument> arguments, const Request& request);

 private:
  struct Tensor {
    Value stored;
    Value offset;
    Value contents;
  };

  Value lower_pointwise(const Lowering& lowering, std::vector<Argument> arguments,
                        const Request& request);
  Dims strides_for(const Lowering& lowering, const Dims& sizes) const;
  void add_output(const Lowering& lowering, Value result, bool in_place);
  void check_nans(const Values& results);

  Call call_;
  std::vector<Tensor> tensors_;
  Values scalars_;
  Values computed_;
  Recipe recipe_;
};

}  // namespace torus::ops
