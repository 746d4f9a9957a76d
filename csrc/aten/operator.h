#pragma once

#include <unordered_map>

#include "aten/signature.h"
#include "base/spin_lock.h"

namespace torus::aten {

/// One overload that has a lowering, with the recipes of the signatures that it has met.
class Operator {
 public:
  using Results = c10::SmallVector<at::Tensor, 3>;

  /// Beyond this many, the recipes are forgotten and traced again as they are needed.
  static constexpr size_t kMaxRecipes = 4096;

  explicit Operator(Binding binding) : binding_(std::move(binding)) {}

  /// For kernels that stand in front of a lowering. `name` is as in "index.Tensor".
  static Operator& named(const std::string& name);

  /// Takes all the arguments of the schema.
  Results call(c10::ArrayRef<c10::IValue> arguments);

 private:
  /// Null where the call falls back.
  using RecipeRef = std::shared_ptr<const ops::Recipe>;

  /// False if the values of the tensors have changed, and must be looked at again.
  bool attempt(c10::ArrayRef<c10::IValue> arguments, Results& results);
  RecipeRef recipe_for(const Signature& signature);
  /// False if another thread has written meanwhile to the storage that the call writes to.
  bool follow(const ops::Recipe& recipe, Signature& signature, c10::ArrayRef<c10::IValue> arguments,
              Results& results) const;

  Binding binding_;
  SpinLock mutex_;
  std::unordered_map<Signature::Key, RecipeRef, Signature::KeyHash> recipes_;
};

}  // namespace torus::aten
