#include "ops/view.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ir/math.h"
#include "ir/shape.h"

namespace torus::ops {

using namespace ir;

namespace {

Dims sorted(Dims values) {
  std::ranges::sort(values);
  return values;
}

/// For each of `axes`, its rank among them.
Dims ranks(const Dims& axes) {
  Dims result;
  for (const int64_t axis : axes) {
    result.push_back(std::ranges::count_if(axes, [&](int64_t other) { return other < axis; }));
  }
  return result;
}

Value apply_lazy_bits(Value x, const View& view) {
  if (view.conjugated) x = conj(x);
  return view.negated ? -x : x;
}

/// Between a dtype and its carrier, which has the same size.
Value recast(Value x, DType dtype) {
  return x.dtype() == DType::kBool || dtype == DType::kBool ? convert(x, dtype) : bitcast(x, dtype);
}

}  // namespace

int64_t View::span() const {
  if (elements() == 0) return 0;
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  return last + 1;
}

Dims View::moving_axes() const {
  Dims axes = axes_between(0, std::ssize(sizes));
  std::erase_if(axes, [&](int64_t axis) { return sizes[axis] <= 1 || strides[axis] == 0; });
  std::ranges::stable_sort(axes, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return axes;
}

bool View::dense() const {
  int64_t inner = elements();
  for (const int64_t axis : moving_axes()) {
    inner /= sizes[axis];
    if (strides[axis] != inner) return inner == 0;
  }
  return inner <= 1;
}

Type View::stored_type() const {
  const Dims axes = moving_axes();
  return {dtype, std::ranges::is_sorted(axes) ? sizes : pick(sizes, axes)};
}

Value reinterpret(Value x, DType dtype) {
  if (x.dtype() == dtype) return flatten(x);
  if (is_complex(x.dtype())) {
    const Dims column{x.elements(), 1};
    return reinterpret(concatenate({reshape(real(x), column), reshape(imag(x), column)}, 1), dtype);
  }
  if (x.dtype() == DType::kBool) return reinterpret(convert(x, DType::kU8), dtype);

  const int64_t count = x.type().bytes() / size_of(dtype);
  if (is_complex(dtype)) {
    const Value parts =
        reshape(narrow(reinterpret(x, real_type(dtype)), 0, 0, 2 * count), {count, 2});
    return flatten(complex(narrow(parts, 1, 0, 1), narrow(parts, 1, 1, 1)));
  }
  const int64_t ratio = size_of(dtype) / size_of(x.dtype());
  if (ratio > 1) x = reshape(narrow(flatten(x), 0, 0, count * ratio), {count, ratio});
  return flatten(bitcast(x, dtype));
}

Access::Access(View view, Type stored)
    : view_(std::move(view)),
      stored_(std::move(stored)),
      capacity_(stored_.bytes() / size_of(view_.dtype)),
      span_(view_.span()),
      moving_(view_.moving_axes()) {
  choose_form(Form::kStoredAxes);
}

Access Access::generalized(int64_t offset) const {
  Access wider = *this;
  wider.view_.offset = offset;
  wider.run_time_offset_ = true;
  wider.choose_form(run_time_offset_ ? form_ : Form::kStoredAxes);
  return wider;
}

void Access::choose_form(Form first) {
  if (span_ == 0) return;
  require(view_.offset + span_ <= capacity_, "a tensor of shape ", view_.sizes, " at offset ",
          view_.offset, " lies outside its storage of ", stored_.bytes(), " bytes");
  // A stretch of a flat buffer, such as a bucket of gradients, must not reshape all of it.
  if (stored_.dims.size() == 1 && view_.dense()) first = std::max(first, Form::kMergedAxes);
  for (form_ = first;; form_ = static_cast<Form>(static_cast<int>(form_) + 1)) {
    lay_out_axes();
    if (admits(view_.offset)) return;
  }
}

void Access::lay_out_axes() {
  axes_.clear();
  if (form_ == Form::kGather) return;

  struct Run {
    int64_t stride, size;
  };
  std::vector<Run> runs;
  for (const int64_t axis : moving_) {
    const Run run{view_.strides[axis], view_.sizes[axis]};
    if (form_ == Form::kMergedAxes && !runs.empty() &&
        runs.back().stride == run.stride * run.size) {
      runs.back() = {run.stride, runs.back().size * run.size};
    } else {
      runs.push_back(run);
    }
  }
  if (form_ == Form::kStoredAxes && stored_.dtype == view_.dtype) {
    // Puts back the axes that the view has selected from.
    int64_t stride = 1;
    for (size_t axis = stored_.dims.size(); axis-- > 0; stride *= stored_.dims[axis]) {
      const auto inner = std::ranges::find_if(runs, [&](Run run) { return run.stride <= stride; });
      const bool fits = inner == runs.end() ||
                        (inner->stride < stride && stride % (inner->stride * inner->size) == 0);
      if (fits && stored_.dims[axis] > 1) runs.insert(inner, {stride, 1});
    }
  }
  if (runs.empty() || runs.back().stride > 1) runs.push_back({1, 1});

  int64_t outer = capacity_;
  for (const auto [stride, size] : runs) {
    const int64_t unit = std::gcd(stride, outer);
    axes_.push_back({unit, outer / unit, size, size == 1 ? 1 : stride / unit});
    outer = unit;
  }
}

bool Access::admits(int64_t offset) const {
  if (span_ == 0) return true;
  if (run_time_offset_ ? offset + span_ > capacity_ : offset != view_.offset) return false;
  return std::ranges::all_of(axes_, [&](const Axis& axis) {
    return offset / axis.unit % axis.extent + (axis.size - 1) * axis.step < axis.extent;
  });
}

DType Access::offset_dtype() const {
  return capacity_ <= std::numeric_limits<int32_t>::max() ? DType::kI32 : DType::kI64;
}

// Bytes of another dtype must come through untouched, and narrow floats and booleans are
// normalized even by ops that only move them.
DType Access::carrier() const {
  if (view_.dtype == stored_.dtype || size_of(view_.dtype) > 2) return view_.dtype;
  return size_of(view_.dtype) == 1 ? DType::kU8 : DType::kU16;
}

Dims Access::of_axes(int64_t Axis::* member) const {
  Dims values;
  for (const Axis& axis : axes_) values.push_back(axis.*member);
  return values;
}

Dims Access::spans() const {
  Dims values;
  for (const Axis& axis : axes_) values.push_back((axis.size - 1) * axis.step + 1);
  return values;
}

Values Access::starts(Builder& builder, Value offset) const {
  const auto number = [&](int64_t n) { return builder.integer(offset_dtype(), n); };
  Values values;
  for (const Axis& axis : axes_) {
    const bool fixed = !run_time_offset_ || axis.size == axis.extent;
    values.push_back(fixed ? number(view_.offset / axis.unit % axis.extent)
                           : offset / number(axis.unit) % number(axis.extent));
  }
  return values;
}

Dims Access::table_dims() const {
  const int64_t row = moving_.size() > 1 ? view_.sizes[moving_.back()] : 1;
  const auto is_whole = [&](int64_t axis) { return view_.strides[axis] % row == 0; };
  const bool has_rows = row > 1 && !run_time_offset_ && view_.strides[moving_.back()] == 1 &&
                        capacity_ % row == 0 && view_.offset % row == 0 &&
                        std::all_of(moving_.begin(), moving_.end() - 1, is_whole);
  return has_rows ? Dims{capacity_ / row, row} : Dims{capacity_};
}

Value Access::addresses(Builder& builder, Value offset) const {
  const DType dtype = offset_dtype();
  const int64_t row = capacity_ / table_dims()[0];
  Dims dims = pick(view_.sizes, moving_);
  if (row > 1) dims.pop_back();
  Value address = run_time_offset_ ? offset : builder.integer(dtype, view_.offset / row);
  for (int64_t i = 0; i < std::ssize(dims); ++i) {
    const Value stride = builder.integer(dtype, view_.strides[moving_[i]] / row);
    address = address + builder.iota(dtype, dims, i) * stride;
  }
  return address;
}

Value Access::read(Value stored, Value offset) const {
  Builder& builder = stored.builder();
  if (span_ == 0) return full(builder, {view_.dtype, view_.sizes}, 0);

  Value x = reinterpret(stored, carrier());
  if (form_ == Form::kGather) {
    x = gather(reshape(x, table_dims()), {0}, {addresses(builder, offset)});
  } else {
    x = reshape(x, of_axes(&Axis::extent));
    Dims first(axes_.size(), 0);
    if (run_time_offset_) {
      x = dynamic_slice(x, starts(builder, offset), spans());
    } else {
      for (size_t i = 0; i < axes_.size(); ++i) {
        first[i] = view_.offset / axes_[i].unit % axes_[i].extent;
      }
    }
    x = slice(x, first, of_axes(&Axis::size), of_axes(&Axis::step));
  }
  x = transpose(reshape(x, pick(view_.sizes, moving_)), inverse(ranks(moving_)));
  x = apply_lazy_bits(recast(x, view_.dtype), view_);
  if (x.elements() == view_.elements()) return reshape(x, view_.sizes);
  return broadcast(x, view_.sizes, sorted(moving_));
}

Value Access::write(Value stored, Value offset, Value contents) const {
  if (span_ == 0) return stored;
  // Where the view repeats an element, the first of the values wins.
  Dims distinct(view_.sizes.size(), 1);
  for (const int64_t axis : moving_) distinct[axis] = view_.sizes[axis];
  Value x = slice(contents, Dims(distinct.size(), 0), distinct, Dims(distinct.size(), 1));
  x = transpose(reshape(x, pick(view_.sizes, sorted(moving_))), ranks(moving_));
  x = apply_lazy_bits(x, view_);

  if (view_.dense() && x.type().bytes() == stored_.bytes()) {
    return reshape(x, view_.stored_type().dims);
  }
  x = write_part(reinterpret(stored, carrier()), offset, recast(x, carrier()));
  if (x.dtype() == stored_.dtype) return reshape(x, stored_.dims);

  const int64_t covered = x.type().bytes();
  if (covered == stored_.bytes()) return x;
  const Value rest = narrow(reinterpret(stored, DType::kU8), 0, covered, stored_.bytes() - covered);
  return concatenate({reinterpret(x, DType::kU8), rest}, 0);
}

Value Access::write_part(Value elements, Value offset, Value update) const {
  Builder& builder = elements.builder();
  if (form_ == Form::kGather) {
    return flatten(scatter(reshape(elements, table_dims()), {0}, {addresses(builder, offset)},
                           update, replace));
  }
  const Value whole = reshape(elements, of_axes(&Axis::extent));
  const Values first = starts(builder, offset);
  update = reshape(update, of_axes(&Axis::size));
  if (update.dims() != spans()) {
    const Dims none(axes_.size(), 0);
    Dims gaps = of_axes(&Axis::step);
    for (int64_t& gap : gaps) --gap;
    const Value written = pad(full(builder, {DType::kBool, update.dims()}, 1),
                              builder.integer(DType::kBool, 0), none, none, gaps);
    update = select(written, pad(update, like(update, 0), none, none, gaps),
                    dynamic_slice(whole, first, spans()));
  }
  return update_slice(whole, update, first);
}

}  // namespace torus::ops
