#pragma once

#include "ir/builder.h"

namespace torus::ops {

/// How a tensor looks at its storage, in elements of `dtype`.
struct View {
  DType dtype = DType::kF32;
  Dims sizes;
  Dims strides;
  int64_t offset = 0;
  bool conjugated = false;
  bool negated = false;

  int64_t elements() const { return product(sizes); }
  /// How many elements lie from its first to its last.
  int64_t span() const;
  /// The axes along which the address changes, the slowest first.
  Dims moving_axes() const;
  /// Whether it has neither gaps nor overlaps.
  bool dense() const;
  /// The type of a storage that this dense view fills.
  Type stored_type() const;
};

/// The way from a storage's value to one view of it, and back.
class Access {
 public:
  /// The cheapest way. The offset is a constant of the program.
  Access(View view, Type stored);

  /// The way for a view that differs from ours only in an offset that we do not admit. The offset
  /// is then given at run time. Each call is more general than the last, so few are ever needed.
  Access generalized(int64_t offset) const;

  bool admits(int64_t offset) const;
  bool has_run_time_offset() const { return run_time_offset_; }
  DType offset_dtype() const;
  const View& view() const { return view_; }
  const Type& stored() const { return stored_; }

  /// `offset` is needed only if it is given at run time.
  ir::Value read(ir::Value stored, ir::Value offset) const;
  /// The storage's new value. If the view fills the storage, it does not depend on the old one.
  ir::Value write(ir::Value stored, ir::Value offset, ir::Value contents) const;

 private:
  enum class Form : uint8_t {
    kStoredAxes,  ///< A slice that keeps the stored value's axes, which spares a TPU a relayout.
    kViewAxes,    ///< A slice of the storage, reshaped to the view's strides.
    kMergedAxes,  ///< The same, with axes merged wherever they are contiguous.
    kGather,
  };
  /// The view takes `size` of `extent` places that lie `unit` elements apart, every `step`th.
  struct Axis {
    int64_t unit, extent, size, step;
  };

  void choose_form(Form first);
  void lay_out_axes();
  DType carrier() const;
  Dims of_axes(int64_t Axis::* member) const;
  Dims spans() const;
  ir::Values starts(ir::Builder& builder, ir::Value offset) const;
  /// The storage as the rows that a gather can take whole, or else flat.
  Dims table_dims() const;
  /// Along the first of those axes.
  ir::Value addresses(ir::Builder& builder, ir::Value offset) const;
  ir::Value write_part(ir::Value elements, ir::Value offset, ir::Value update) const;

  View view_;
  Type stored_;
  int64_t capacity_;  // How many of the view's elements the storage has room for.
  int64_t span_;
  Dims moving_;
  Form form_ = Form::kStoredAxes;
  bool run_time_offset_ = false;
  std::vector<Axis> axes_;
};

/// The bytes of `x` as a flat run of `dtype`, without any remainder at the end.
ir::Value reinterpret(ir::Value x, DType dtype);

}  // namespace torus::ops
