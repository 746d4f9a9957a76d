#include "aten/unboxed.h"

#include <array>

namespace torus::aten {
namespace {

template <size_t N>
class BorrowedArguments {
 public:
  template <class... Arguments>
  explicit BorrowedArguments(const Arguments&... arguments) : values_{borrow(arguments)...} {}
  BorrowedArguments(const BorrowedArguments&) = delete;
  BorrowedArguments& operator=(const BorrowedArguments&) = delete;
  ~BorrowedArguments() {
    for (c10::IValue& value : values_) {
      if (value.isTensor()) Traits::destroyBorrow(value.toTensor());
    }
  }

  c10::ArrayRef<c10::IValue> values() const { return values_; }

 private:
  using Traits = c10::MaybeOwnedTraits<at::Tensor>;

  static c10::IValue borrow(const at::Tensor& tensor) { return Traits::createBorrow(tensor); }
  static c10::IValue borrow(const c10::Scalar& number) { return number; }

  std::array<c10::IValue, N> values_;
};

template <class... Rest>
torch::CppFunction kernel_taking(Operator& lowered, bool in_place) {
  using Borrowed = BorrowedArguments<1 + sizeof...(Rest)>;
  if (in_place) {
    return torch::CppFunction([&lowered](at::Tensor& self, const Rest&... rest) -> at::Tensor& {
      lowered.call(Borrowed(self, rest...).values());
      return self;
    });
  }
  return torch::CppFunction([&lowered](const at::Tensor& self, const Rest&... rest) {
    return std::move(lowered.call(Borrowed(self, rest...).values())[0]);
  });
}

/// A letter for each: T for a tensor that is read, W for one that is written, S for a number.
std::string letters_for(const std::vector<c10::Argument>& arguments) {
  std::string letters;
  for (const c10::Argument& argument : arguments) {
    const c10::TypeKind kind = argument.real_type()->kind();
    if (kind == c10::TypeKind::TensorType) {
      letters += argument.alias_info() != nullptr ? 'W' : 'T';
    } else {
      letters += kind == c10::TypeKind::NumberType ? 'S' : '?';
    }
  }
  return letters;
}

}  // namespace

std::optional<torch::CppFunction> unboxed_kernel(const c10::FunctionSchema& schema,
                                                 Operator& lowered) {
  using T = at::Tensor;
  using S = c10::Scalar;
  const std::string result = letters_for(schema.returns());
  const std::string arguments = letters_for(schema.arguments());
  if ((result != "T" && result != "W") || !arguments.starts_with(result)) return std::nullopt;
  const bool in_place = result == "W";
  const std::string rest = arguments.substr(1);
  if (rest.empty()) return kernel_taking<>(lowered, in_place);
  if (rest == "T") return kernel_taking<T>(lowered, in_place);
  if (rest == "S") return kernel_taking<S>(lowered, in_place);
  if (rest == "TS") return kernel_taking<T, S>(lowered, in_place);
  if (rest == "TTS") return kernel_taking<T, T, S>(lowered, in_place);
  if (rest == "TTSS") return kernel_taking<T, T, S, S>(lowered, in_place);
  return std::nullopt;
}

}  // namespace torus::aten
