// Scaled dot-product attention. Backward works the weights out again from their log-sum-exp, so
// nothing of the size queries x keys is kept.

#include <algorithm>
#include <cmath>

#include "ops/lowerings/blockwise_attention.h"
#include "ops/lowerings/matrix.h"
#include "ops/strides.h"

namespace torus::ops {
namespace {

/// The strides of [batch, heads, length, ...] that is stored with its heads within its length.
Dims heads_inside(const Dims& sizes) {
  return strides_in_order(sizes, sizes.size() == 4 ? Dims{3, 1, 2, 0} : Dims{1, 2, 0});
}

/// Query heads that share a key head are further rows of one product, so no key is repeated.
class Attention {
 public:
  Attention(Call& call, Value query, Value key, Value value, Value mask, bool causal, Value scale)
      : call_(call), query_(query), key_(key), mask_(mask), causal_(causal) {
    require_same_dtype({query, key, value});
    require(query.rank() == 4 && key.rank() == 4 && key.dims() == value.dims() &&
                key.dim(0) == query.dim(0) && key.dim(3) == query.dim(3) && key.dim(1) > 0 &&
                query.dim(1) % key.dim(1) == 0,
            "expected [batch, heads, length, size] for each of query, key and value");
    const DType wide = widen(query).dtype();
    require(!mask || mask.dtype() == wide || mask.dtype() == query.dtype(), "bad mask");
    scale_ = scale ? convert(scale, wide) : call.builder.constant(wide, 1 / std::sqrt(key.dim(3)));
  }

  /// Past this, the scores of one head would take more than 16 MiB.
  bool is_long() const {
    return query_.dim(2) * key_.dim(2) > int64_t{2048} * 2048 && key_.elements() > 0;
  }
  AttentionTerms terms(Value value) const {
    return {.query = query_,
            .key = key_,
            .value = value,
            .scale = scale_,
            .mask = mask_,
            .after = causal_ ? 0 : -1};
  }

  /// Long causal attention is done in bands of queries, each without the keys that it cannot see.
  std::vector<Attention> bands() const {
    constexpr int64_t kMostBands = 4;
    constexpr int64_t kTile = 128;
    const int64_t length = query_.dim(2);
    const int64_t count = std::min(kMostBands, length / (2 * kTile));
    const bool is_triangle = causal_ && !mask_ && length == key_.dim(2);
    if (!is_triangle || call_.sizes_change || count < 2 || length % (count * kTile) != 0) {
      return {*this};
    }
    std::vector<Attention> bands(count, *this);
    for (int64_t i = 0; i < count; ++i) {
      bands[i].first_query_ = i * length / count;
      bands[i].query_ = narrow(query_, 2, bands[i].first_query_, length / count);
      bands[i].key_ = narrow(key_, 2, 0, (i + 1) * length / count);
    }
    return bands;
  }
  // A band's part of a tensor that has a row for each query, or for each key.
  Value for_queries(Value x) const { return as_rows(narrow(x, 2, first_query_, query_.dim(2))); }
  Value for_keys(Value x) const { return narrow(x, 2, 0, key_.dim(2)); }
  /// Undoes `as_rows`.
  Value by_heads(Value x) const {
    return reshape(x, joined(pick(query_.dims(), {0, 1, 2}), {x.dim(3)}));
  }

  /// [batch, heads, length, size] as [batch, key heads, rows, size].
  Value as_rows(Value x) const { return reshape(x, {x.dim(0), key_.dim(1), rows(), x.dim(3)}); }
  Value product(Value a, Value b) const {
    return matmul(convert(a, key_.dtype()), b, scale_.dtype(), call_.precision_for(key_.dtype()));
  }
  Value scaled(Value x) const { return x * scale_; }

  Value scores() const {
    Value result = scaled(product(as_rows(query_), transposed(key_)));
    if (mask_) result = result + mask_rows();
    if (!causal_) return result;
    Value row = call_.builder.iota(DType::kI32, {group(), query_.dim(2)}, 1);
    if (first_query_ > 0) row = row + call_.builder.integer(DType::kI32, first_query_);
    const Value column = call_.builder.iota(DType::kI32, {key_.dim(2)}, 0);
    return select(column <= reshape(row, {rows(), 1}), result, -kInfinity);
  }

 private:
  int64_t group() const { return query_.dim(1) / key_.dim(1); }
  int64_t rows() const { return group() * query_.dim(2); }

  Value mask_rows() const {
    const Value mask = reshape(widen(mask_), joined(Dims(4 - mask_.rank(), 1), mask_.dims()));
    const bool by_head = mask.dim(1) > 1;
    const Dims dims{mask.dim(0), by_head ? query_.dim(1) : group(), query_.dim(2), key_.dim(2)};
    return reshape(broadcast_to(mask, dims), {dims[0], by_head ? key_.dim(1) : 1, rows(), dims[3]});
  }

  Call& call_;
  Value query_, key_, mask_, scale_;
  bool causal_;
  int64_t first_query_ = 0;
};

Values attend(Call& call, Value query, Value key, Value value, double dropout, bool causal,
              Value mask, Value scale) {
  require(dropout == 0, "there is no dropout");
  const Attention attention(call, query, key, value, mask, causal, scale);
  const Dims row_sizes = pick(query.dims(), {0, 1, 2});
  if (attention.is_long()) {
    const Values results = attend_blockwise(call, attention.terms(value));
    return {results[0], call.with_strides(results[1], heads_inside(row_sizes))};
  }
  Values outputs;
  Values log_totals;
  for (const Attention& band : attention.bands()) {
    const Value scores = band.scores();
    // A row that is masked throughout gives zeros.
    Value largest = unsqueeze(reduce(Prim::kMaximum, scores, {3}), 3);
    largest = select(eq(largest, -kInfinity), 0, largest);
    const Value weights = exp(scores - largest);
    Value total = unsqueeze(sum(weights, {3}), 3);
    total = select(eq(total, 0), 1, total);

    const Value output = band.product(weights, band.for_keys(value)) / total;
    outputs.push_back(convert(band.by_heads(output), query.dtype()));
    log_totals.push_back(squeeze(band.by_heads(largest + log(total)), 3));
  }
  return {concatenate(outputs, 2),
          call.with_strides(concatenate(log_totals, 2), heads_inside(row_sizes))};
}

Values attend_backward(Call& call, Value grad, Value query, Value key, Value value, Value output,
                       Value log_total, double /*dropout*/, bool causal, Value mask, Value scale) {
  const Attention attention(call, query, key, value, mask, causal, scale);
  require(grad.type() == query.type() && output.type() == query.type(), "bad gradient");
  const auto like_input = [&](Value x, Value input) {
    return call.with_strides(convert(reshape(x, input.dims()), input.dtype()),
                             heads_inside(input.dims()));
  };
  if (attention.is_long()) {
    const Values grads =
        attend_blockwise_backward(call, attention.terms(value), grad, output, log_total);
    return {like_input(grads[0], query), like_input(grads[1], key), like_input(grads[2], value)};
  }
  Values of_queries;
  Value of_keys;
  Value of_values;
  const auto add_to = [&](Value& total, Value part) {
    part = pad_axis(part, 2, 0, key.dim(2) - part.dim(2));
    total = total ? total + part : part;
  };
  for (const Attention& band : attention.bands()) {
    const Value g = band.for_queries(grad);
    const Value weights = exp(band.scores() - band.for_queries(unsqueeze(log_total, 3)));
    const Value of_weights = band.product(g, transposed(band.for_keys(value)));
    // The two sums are equal, and the first is shorter. But where one weight is nearly 1, the
    // difference below would be little else than the rounding of a narrow output.
    const Value expected = output.dtype() == weights.dtype()
                               ? band.for_queries(unsqueeze(sum(grad * output, {3}), 3))
                               : unsqueeze(sum(weights * of_weights, {3}), 3);
    const Value of_scores = band.scaled(weights * (of_weights - expected));

    const Value of_query = band.by_heads(band.product(of_scores, band.for_keys(key)));
    of_queries.push_back(convert(of_query, query.dtype()));
    add_to(of_keys, band.product(transposed(of_scores), band.for_queries(query)));
    add_to(of_values, band.product(transposed(weights), g));
  }
  return {like_input(concatenate(of_queries, 2), query), like_input(of_keys, key),
          like_input(of_values, value)};
}

AttentionTerms windowed_terms(Call& call, const Values& tensors, int64_t before, int64_t after,
                              Value scale) {
  AttentionTerms terms =
      Attention(call, tensors[0], tensors[1], tensors[2], {}, false, scale).terms(tensors[2]);
  require(tensors[0].elements() > 0 && tensors[1].elements() > 0,
          "attention needs a query and a key");
  terms.before = before;
  terms.after = after;
  if (tensors.size() > 3) {
    terms.query_segments = tensors[3];
    terms.key_segments = tensors.at(4);
  }
  return terms;
}

Values attend_windowed(Call& call, const Values& tensors, int64_t before, int64_t after,
                       Value scale) {
  return attend_blockwise(call, windowed_terms(call, tensors, before, after, scale));
}

Values attend_windowed_backward(Call& call, Value grad, Value output, Value log_total,
                                const Values& tensors, int64_t before, int64_t after, Value scale) {
  return attend_blockwise_backward(call, windowed_terms(call, tensors, before, after, scale), grad,
                                   output, log_total);
}

// PyTorch calls the first two for every device but CUDA and XPU, despite their names.
TORUS_LOWERINGS(ops) {
  ops.add("_scaled_dot_product_flash_attention_for_cpu", attend)
      .contraction()
      .laid_out(Layout::kLikeInput);
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward).contraction();
  ops.add("torus::windowed_attention", attend_windowed).contraction();
  ops.add("torus::windowed_attention_backward", attend_windowed_backward).contraction();
}

}  // namespace
}  // namespace torus::ops
