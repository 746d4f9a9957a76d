#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten/origin.h"
#include "engine/value.h"
#include "ops/tracer.h"

namespace torus::aten {

/// How one overload's arguments meet its lowering.
struct Binding {
  Binding(c10::OperatorHandle overload, c10::OperatorHandle functional,
          const ops::Lowering& lowering);

  c10::OperatorHandle overload;
  /// The overload that the lowering was written for.
  c10::OperatorHandle functional;
  const ops::Lowering& lowering;
  bool in_place = false;

  /// For each of the lowering's parameters, its position in the schema.
  std::vector<int32_t> positions;
  /// Arguments that a newer PyTorch has added. The lowering serves only their defaults.
  std::vector<int32_t> unknown;
  int32_t generator = -1;
  int32_t device = -1;
};

/// One call: what decides its recipe, and the values that it reads.
class Signature {
 public:
  /// All of it but the offsets of unpadded tensors, which a recipe checks for itself.
  using Key = c10::SmallVector<uint64_t, 48>;

  struct KeyHash {
    size_t operator()(const Key& key) const;
  };

  /// A word for all the switches that any op's recipe depends on, outside debug mode.
  static uint64_t settings();
  /// Adds how `tensor` sees `value`, which is that of its storage.
  static void add_layout(Key& key, const at::Tensor& tensor, const engine::Value& value);

  Signature(const Binding& binding, c10::ArrayRef<c10::IValue> arguments);

  const Key& key() const { return key_; }
  /// The key without the ranges of the numbers, with which it ends.
  Key family() const { return {key_.begin(), key_.end() - ranges_.size()}; }
  const Origin& origin() const { return origin_; }
  c10::DeviceIndex device() const { return device_; }
  c10::ArrayRef<const at::Tensor*> tensors() const { return tensors_; }
  c10::SmallVectorImpl<engine::Hold>& values() { return values_; }

  /// Whether a recipe with this key admits the offsets, and still pads what it should.
  bool suits(const ops::Recipe& recipe) const;

  /// The slow path. `outgrown` is the recipe for this key or family that did not suit, if any.
  /// Empty if the call must run on the CPU; throws PyTorch's own error if it is invalid.
  std::optional<ops::Recipe> trace(const ops::Recipe* outgrown) const;

 private:
  void add_argument(const c10::IValue& argument, ops::Passing passing, bool may_be_on_host);
  void add_tensor(const at::Tensor& tensor, bool may_be_on_host);
  void add_static(const c10::IValue& argument);
  void describe_to(ops::Call& call) const;
  std::optional<bounds::Request> padding_request() const;

  const Binding& binding_;
  c10::ArrayRef<c10::IValue> arguments_;
  Origin origin_;
  Key key_;
  c10::SmallVector<uint64_t, 4> ranges_;
  c10::DeviceIndex device_ = -1;
  bool check_nans_;
  bool in_lockstep_ = false;
  ir::Precision precision_ = ir::Precision::kDefault;
  c10::SmallVector<const at::Tensor*, 6> tensors_;
  c10::SmallVector<engine::Hold, 6> values_;
};

}  // namespace torus::aten
