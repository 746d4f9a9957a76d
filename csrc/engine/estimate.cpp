#include "engine/estimate.h"

#include <algorithm>
#include <map>

#include "base/tiles.h"

namespace torus::engine {
namespace {

using ir::Prim;

enum class Kind : uint8_t {
  kView,       ///< Any kernel can read its operand through it.
  kPointwise,  ///< It is worked out again in each kernel that needs it, unless that costs more.
  kReduction,  ///< It ends a kernel, which takes in the pointwise work before it.
  kProduct,    ///< Its operands are in memory, and it takes in the pointwise work after it.
  kUpdate,     ///< It writes into its first operand.
  kOpaque,     ///< Its operands and results are in memory.
};

Kind kind_of(const ir::Node& node) {
  using enum Prim;
  const auto is = [&](auto... prims) { return ((node.prim == prims) || ...); };
  if (is(kReshape, kTranspose, kBroadcast, kSlice, kDynamicSlice, kBitcast)) return Kind::kView;
  if (is(kReduce, kReduceWindow)) return Kind::kReduction;
  if (is(kDot, kConvolution)) return Kind::kProduct;
  if (is(kDynamicUpdateSlice, kScatter)) return Kind::kUpdate;
  const bool stands_alone = is(kGather, kTopK, kFft, kCholesky, kTriangularSolve, kCustomCall,
                               kCall, kRandomBits, kAllGather, kAllToAll, kCollectivePermute);
  return stands_alone || !node.regions.empty() ? Kind::kOpaque : Kind::kPointwise;
}

/// A whole program as one graph, whose values are in the order in which they are made.
class Fusion {
 public:
  Fusion(const Plan& plan, bool is_tiled) : is_tiled_(is_tiled), traffic_(plan.steps.size()) {
    splice(plan);
    for (size_t i = values_.size(); i-- > 0;) {
      Item& value = values_[i];
      if (!value.is_output && value.users == 0) continue;
      for (const size_t operand : value.operands) {
        ++values_[operand].users;
        values_[operand].user = i;
      }
    }
    for (now_ = 0; now_ < values_.size(); ++now_) {
      if (values_[now_].is_output || values_[now_].users > 0) place(values_[now_]);
    }
  }

  Estimate result() const {
    std::vector<int64_t> changes(values_.size() + 2);
    int64_t outputs = 0;
    for (const Item& value : values_) {
      changes[value.first] += value.held;
      changes[(value.holds_output ? values_.size() : value.last) + 1] -= value.held;
      if (value.holds_output) outputs += value.held;
    }
    int64_t held = 0;
    int64_t peak = 0;
    for (const int64_t change : changes) peak = std::max(peak, held += change);
    // Until an output is written, its buffer can serve for a temporary.
    return {traffic_, std::max<int64_t>(peak - outputs, 0)};
  }

 private:
  struct Item {
    const Type* type = nullptr;
    /// Null for an input of the program.
    const ir::Node* node = nullptr;
    size_t step = 0;
    std::vector<size_t> operands;
    int64_t users = 0;
    size_t user = 0;
    bool is_output = false;
    /// Whether it is an output that takes over the buffer of an input.
    bool is_donee = false;

    bool is_stored = false;
    /// A product that never reaches memory, and the end of the pointwise work that takes it in.
    bool is_absorbed = false;
    bool ends_product = false;
    /// The value whose buffer it is in.
    Item* owner = nullptr;
    int64_t held = 0;
    bool holds_output = false;
    size_t first = 0;
    size_t last = 0;
  };
  using Reads = std::map<size_t, int64_t>;

  void splice(const Plan& plan) {
    std::map<int32_t, size_t> by_slot;
    auto slot = plan.operands.begin();
    int32_t results = 0;
    for (size_t step = 0; step < plan.steps.size(); ++step) {
      const ir::Fragment& fragment = *plan.steps[step];
      std::vector<size_t> firsts;
      const auto at = [&](ir::Use use) { return firsts[use.node] + use.result; };
      for (const ir::Node& node : fragment.graph->nodes) {
        if (node.prim == Prim::kParameter) {
          const auto [entry, is_new] = by_slot.try_emplace(*slot, values_.size());
          if (is_new)
            values_.push_back({node.types.data(), plan.inputs[~*slot].fill ? &node : nullptr});
          firsts.push_back(entry->second);
          ++slot;
          continue;
        }
        firsts.push_back(values_.size());
        for (const Type& type : node.types) {
          Item& value = values_.emplace_back(&type, &node, step);
          // A kernel with several results reads its operands once.
          if (&type != node.types.data()) value.operands = {firsts.back()};
          for (const ir::Use use : node.operands) {
            if (&type == node.types.data()) value.operands.push_back(at(use));
          }
        }
      }
      for (size_t i = 0; i < fragment.results.size(); ++i) {
        by_slot[results++] = at(fragment.graph->results[i]);
      }
    }
    for (const int32_t output : plan.outputs) values_[by_slot[output]].is_output = true;
    for (const Plan::Input& input : plan.inputs) {
      if (input.is_donated()) values_[by_slot[plan.outputs[input.donated_to]]].is_donee = true;
    }
  }

  int64_t bytes_of(const Item& value) const {
    return is_tiled_ ? tiled_bytes(*value.type) : value.type->bytes();
  }

  /// Adds the stored values that `index` is worked out from, and the bytes of each that it takes.
  void collect(size_t index, int64_t elements, Reads& reads) const {
    const Item& value = values_[index];
    elements = std::min(elements, value.type->elements());
    if (value.is_absorbed || elements <= 1) return;
    const auto [entry, is_new] = reads.try_emplace(index, 0);
    if (value.is_stored) {
      entry->second = std::max(entry->second, elements * size_of(value.type->dtype));
    } else if (is_new) {
      for (const size_t operand : value.operands) collect(operand, elements, reads);
    }
  }

  Reads reads_of(const Item& value, int64_t elements = INT64_MAX, size_t first_operand = 0) const {
    Reads reads;
    for (size_t i = first_operand; i < value.operands.size(); ++i) {
      collect(value.operands[i], elements, reads);
    }
    return reads;
  }

  static int64_t total(const Reads& reads) {
    int64_t bytes = 0;
    for (const auto& [index, part] : reads) bytes += part;
    return bytes;
  }

  void read(const Reads& reads, size_t step) {
    traffic_[step] += total(reads);
    for (const auto& [index, bytes] : reads) {
      if (values_[index].is_stored) values_[index].owner->last = now_;
    }
  }

  void write(Item& value) {
    traffic_[value.step] += bytes_of(value);
    value.is_stored = true;
    value.owner = &value;
    value.held = value.is_donee ? 0 : bytes_of(value);
    value.holds_output = value.is_output;
    value.first = value.last = now_;
  }

  void share_buffer(Item& value, const Item& source) const {
    value.is_stored = true;
    value.owner = source.owner;
    value.owner->last = now_;
    value.owner->holds_output = value.owner->holds_output || (value.is_output && !value.is_donee);
  }

  void store(Item& value) {
    if (value.is_stored || value.is_absorbed) return;
    if (value.node->prim == Prim::kReshape && values_[value.operands[0]].is_stored) {
      return share_buffer(value, values_[value.operands[0]]);
    }
    read(reads_of(value, value.type->elements()), value.step);
    write(value);
  }

  /// For a kernel that can look through views, and takes in no arithmetic.
  void store_behind_views(size_t index) {
    while (!values_[index].is_stored && kind_of(*values_[index].node) == Kind::kView) {
      index = values_[index].operands[0];
    }
    if (!values_[index].operands.empty()) store(values_[index]);
  }

  /// Whether the work after `product` joins its kernel, which ends where the result is narrowest.
  bool absorb(Item& product) {
    Item* end = &product;
    for (const Item* at = end; at->users == 1 && !at->is_output;) {
      Item& next = values_[at->user];
      if (kind_of(*next.node) > Kind::kPointwise || next.ends_product ||
          next.type->elements() != product.type->elements()) {
        break;
      }
      if (next.type->bytes() <= end->type->bytes()) end = &next;
      at = &next;
    }
    if (end == &product) return false;
    end->step = product.step;
    return end->ends_product = product.is_absorbed = true;
  }

  void place(Item& value) {
    if (value.node == nullptr) {
      value.is_stored = true;
      value.owner = &value;
      return;
    }
    const Kind kind = kind_of(*value.node);
    if (kind <= Kind::kPointwise) {
      const bool is_worth_it =
          value.users > 1 && total(reads_of(value, value.type->elements())) > value.type->bytes();
      if (value.is_output || value.ends_product || is_worth_it) store(value);
      return;
    }
    if (value.type != value.node->types.data()) return write(value);
    if (kind == Kind::kUpdate) {
      Item& target = values_[value.operands[0]];
      store(target);
      const Reads update = reads_of(value, INT64_MAX, 1);
      read(update, value.step);
      traffic_[value.step] += total(update);
      return target.is_stored ? share_buffer(value, target) : write(value);
    }
    if (kind != Kind::kReduction) {
      for (const size_t operand : value.operands) store_behind_views(operand);
    }
    const bool picks = value.node->prim == Prim::kGather;
    read(reads_of(value, picks ? value.type->elements() : INT64_MAX), value.step);
    if (kind != Kind::kProduct || !absorb(value)) write(value);
  }

  bool is_tiled_;
  std::vector<Item> values_;
  std::vector<int64_t> traffic_;
  size_t now_ = 0;
};

}  // namespace

Estimate estimate(const Plan& plan, bool is_tiled) { return Fusion(plan, is_tiled).result(); }

}  // namespace torus::engine
