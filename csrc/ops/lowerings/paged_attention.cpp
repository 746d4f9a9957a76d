// Causal attention of many sequences to a cache in pages. The lengths are data, and loops visit
// only the pages that a query can see. So one program serves any batch, at a cost that the pool's
// size has no part in.

#include <algorithm>

#include "ops/lowerings/matrix.h"
#include "ops/lowerings/row_tiles.h"

namespace torus::ops {
namespace {

class PagedAttention {
 public:
  struct Terms {
    Value query, pages, page_table, lengths, starts;
    int64_t window = 0;
    double scale = 1;
    double soft_cap = 0;
  };

  PagedAttention(Call& call, const Terms& terms)
      : call_(call),
        terms_(terms),
        size_(terms.query.dim(2)),
        page_size_(terms.pages.dim(1)),
        heads_(product(pick(terms.pages.dims(), axes_between(2, terms.pages.rank()))) / size_ / 2),
        starts_(narrow(terms.starts, 0, 0, terms.lengths.dim(0))),
        ends_(narrow(terms.starts, 0, 1, terms.lengths.dim(0))) {
    require(heads_ > 0 && terms.query.dim(1) % heads_ == 0 &&
                terms.pages.elements() == terms.pages.dim(0) * page_size_ * heads_ * 2 * size_,
            "pages of ", terms.pages.dims(), " do not suit queries of ", terms.query.dims());
    check_bounds();
  }

  /// A sequence that is decoding would waste all but one row of a tile, so it has a loop of its
  /// own.
  Value result() const {
    const int64_t rows = terms_.query.dim(0);
    Value output =
        full(call_.builder, {terms_.query.dtype(), {rows, terms_.query.dim(1) * size_}}, 0);
    if (rows <= kMostSingleRows) return reshape(attend(output, ends_, 1), terms_.query.dims());
    const Value is_short = ends_ - starts_ <= static_cast<double>(kMostSingleRows);
    output = attend(output, select(is_short, ends_, starts_), 1);
    output = attend(output, select(is_short, starts_, ends_), std::min(rows, kQueriesInTile));
    return reshape(output, terms_.query.dims());
  }

 private:
  static constexpr int64_t kMostSingleRows = 8;
  static constexpr int64_t kQueriesInTile = 64;
  static constexpr int64_t kKeysInTile = 64;  // Or a page, if that has more.

  Value number(int64_t value) const { return call_.builder.integer(DType::kI32, value); }

  void check_bounds() const {
    const int64_t rows = terms_.query.dim(0);
    const int64_t longest = terms_.page_table.dim(1) * page_size_;
    call_.check((starts_ < 0) | (ends_ < starts_) | (ends_ > number(rows)), ErrorKind::kIndex,
                str("a sequence's queries end at row {}, which is before their start or past the ",
                    rows, " rows"),
                ends_);
    call_.check((terms_.lengths < ends_ - starts_) | (terms_.lengths > number(longest)),
                ErrorKind::kIndex,
                str("a length of {} is less than that sequence's queries, or more than the ",
                    longest, " tokens of its pages"),
                terms_.lengths);
    checked_index(call_, terms_.page_table, terms_.pages.dim(0), false,
                  str("page {} is out of range for a pool of ", terms_.pages.dim(0)));
  }

  Value attend(Value output, Value ends, int64_t rows_in_tile) const {
    const Value queries = reshape(terms_.query, output.dims());
    return RowTiles(starts_, ends, output.dim(0), rows_in_tile)
        .fold(output, [&](const RowTiles::Tile& tile, Value so_far) {
          return tile.put(so_far, attend_tile(tile, tile.of(queries)));
        });
  }

  /// The softmax is kept as a running maximum, a total of weights, and a sum of weighted values.
  Value attend_tile(const RowTiles::Tile& tile, Value queries) const {
    const int64_t rows = queries.dim(0);
    const int64_t group = terms_.query.dim(1) / heads_;
    const int64_t pages = std::max<int64_t>(kKeysInTile / page_size_, 1);
    const int64_t keys = pages * page_size_;
    // Query heads that share a key head are further rows of one product.
    const Value query =
        reshape(transpose(reshape(queries, {rows, heads_, group, size_}), {1, 0, 2, 3}),
                {heads_, rows * group, size_});

    const Value length =
        min(tile.own(terms_.lengths), number(terms_.page_table.dim(1) * page_size_));
    const Value first_position = length - tile.own(ends_) + tile.start;
    const Value positions =
        reshape(tile.start.builder().iota(DType::kI32, {rows, group}, 0), {rows * group, 1}) +
        first_position;
    const Value last_key = min(first_position + number(rows), length) - 1;
    const Value first_query = max(first_position, length - tile.own(ends_) + tile.own(starts_));
    const Value first_key =
        terms_.window > 0 ? max(first_query - number(terms_.window - 1), 0) : like(length, 0);
    const Value first_tile = first_key / number(keys);
    const Value table = tile.own(terms_.page_table);

    const DType wide = widen(query).dtype();
    const auto filled = [&](int64_t columns, double filler) {
      return full(call_.builder, {wide, {heads_, rows * group, columns}}, filler);
    };
    const Values sums = loop_while(
        {filled(1, -kInfinity), filled(1, 0), filled(size_, 0)},
        [&](Value round, const Values& /*state*/) {
          return (first_tile + round) * number(keys) <= last_key;
        },
        [&](Value round, const Values& state) {
          const Value start = (first_tile + round) * number(keys);
          const Value at = round.builder().iota(DType::kI32, {keys}, 0) + start;
          const Value wanted =
              round.builder().iota(DType::kI32, {pages}, 0) + start / number(page_size_);
          const Value own_pages =
              min(max(wanted, first_key / number(page_size_)), last_key / number(page_size_));
          const Value both =
              reshape(take(terms_.pages, 0, take(table, 0, own_pages)), {keys, heads_, 2, size_});
          const auto half = [&](int64_t which) {
            return transpose(squeeze(narrow(both, 2, which, 1), 2), {1, 0, 2});
          };
          // The rest of a page is left from another sequence, and may hold NaN.
          const Value value =
              select(unsqueeze((at >= first_key) & (at <= last_key), 1), half(1), 0);
          Value is_seen = at <= positions;
          if (terms_.window > 0) is_seen = is_seen & (at > positions - number(terms_.window));
          return accumulated(state, select(is_seen, scores(query, half(0)), -kInfinity), value);
        });
    const Value output = reshape(sums[2] / sums[1], {heads_, rows, group, size_});
    return reshape(transpose(output, {1, 0, 2, 3}), queries.dims());
  }

  Value product_of(Value a, Value b) const {
    return matmul(convert(a, b.dtype()), b, widen(b).dtype(), call_.precision_for(b.dtype()));
  }

  Value scores(Value query, Value key) const {
    const Value scaled = product_of(query, transposed(key)) * terms_.scale;
    return terms_.soft_cap > 0 ? tanh(scaled / terms_.soft_cap) * terms_.soft_cap : scaled;
  }

  Values accumulated(const Values& state, Value scores, Value value) const {
    const Value largest = max(state[0], unsqueeze(reduce(Prim::kMaximum, scores, {2}), 2));
    const Value shift = select(eq(largest, -kInfinity), 0, largest);
    const Value weights = exp(scores - shift);
    const Value kept = exp(state[0] - shift);
    return {largest, state[1] * kept + unsqueeze(sum(weights, {2}), 2),
            state[2] * kept + product_of(weights, value)};
  }

  Call& call_;
  Terms terms_;
  int64_t size_, page_size_, heads_;
  Value starts_, ends_;
};

Value attend_to_pages(Call& call, Value query, Value pages, Value page_table, Value lengths,
                      Value starts, int64_t window, double scale, double soft_cap) {
  require_same_dtype({query, pages});
  require(is_float(query.dtype()) && query.rank() == 3 && query.elements() > 0 &&
              pages.rank() >= 3 && pages.elements() > 0,
          "expected queries of [tokens, heads, size] and pages of [pages, page size, ...]");
  require_same_dtype({page_table, lengths, starts});
  require(page_table.dtype() == DType::kI32 && page_table.rank() == 2 &&
              page_table.elements() > 0 && lengths.dims() == Dims{page_table.dim(0)} &&
              starts.dims() == Dims{page_table.dim(0) + 1},
          "expected an int32 table with a length for each of its rows, and one more start");
  return PagedAttention(call, {query, pages, page_table, lengths, starts, window, scale, soft_cap})
      .result();
}

TORUS_LOWERINGS(ops) { ops.add("torus::paged_attention", attend_to_pages).contraction(); }

}  // namespace
}  // namespace torus::ops
