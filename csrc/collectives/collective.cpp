#include "collectives/collective.h"

#include <numeric>

#include "ir/math.h"

namespace torus::collectives {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

DType bits_of(DType dtype) {
  switch (size_of(dtype)) {
    case 1:
      return DType::kU8;
    case 2:
      return DType::kU16;
    case 4:
      return DType::kU32;
    default:
      return DType::kU64;
  }
}

// The CPU plugin has no collective broadcast. A sum of bits keeps -0 and NaN as they are.
Value broadcast_from(int64_t root, Value x, const Teams& teams) {
  const auto recast = x.dtype() == DType::kBool ? convert : bitcast;
  const Value is_root = eq(replica_id(x.builder()), static_cast<double>(root));
  const Value bits = select(is_root, recast(x, bits_of(x.dtype())), 0);
  return recast(all_reduce(Prim::kAdd, bits, teams), x.dtype());
}

Value apply(const Collective& collective, Value x, const Teams& teams) {
  using enum Collective::Kind;
  switch (collective.kind) {
    case kBroadcast:
      return broadcast_from(collective.peer, x, teams);
    case kAllReduce:
      return all_reduce(collective.combine, x, teams);
    case kReduceScatter:
      return reduce_scatter(collective.combine, x, teams);
    case kAllGather:
      return all_gather(x, teams);
    case kAllToAll:
      return all_to_all(x, teams);
    default:
      return collective_permute(x, 0, 1);
  }
}

}  // namespace

Type Collective::result(int64_t group_size) const {
  Type type = operand;
  if (kind == Kind::kReduceScatter) type.dims[0] /= group_size;
  if (kind == Kind::kAllGather) type.dims[0] *= group_size;
  if (kind == Kind::kAllToAll) type.dims = {std::reduce(received.begin(), received.end())};
  if (kind == Kind::kSend) type.dims = {0};
  return type;
}

std::string Collective::terms() const {
  if (kind == Kind::kBarrier) return name;
  if (kind == Kind::kAllToAll) return str(name, " of ", operand.dtype);
  return str(name, " of ", operand.elements(), " x ", operand.dtype);
}

Digest Collective::imbalance(int64_t rank) const {
  Digest total;
  for (size_t other = 0; other < sent.size(); ++other) {
    const Digest given = Digest::of(str(rank, ' ', other, ' ', sent[other]));
    const Digest expected = Digest::of(str(other, ' ', rank, ' ', received[other]));
    total.low += given.low - expected.low;
    total.high += given.high - expected.high;
  }
  return total;
}

FragmentRef Collective::lower(const Teams& teams) const {
  constexpr std::array kNames{"barrier",    "broadcast",  "all_reduce", "reduce_scatter",
                              "all_gather", "all_to_all", "transfer",   "transfer"};
  Builder builder;
  const Value exchanged = apply(*this, builder.parameter(operand, 0), teams);
  auto fragment = std::make_shared<Fragment>(str("c10d::", kNames.at(static_cast<size_t>(kind))),
                                             builder.finish({exchanged}));
  fragment->operands = {operand};
  fragment->ranks = std::ssize(teams[0]);
  return fragment;
}

}  // namespace torus::collectives
