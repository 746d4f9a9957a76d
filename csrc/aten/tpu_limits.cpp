#include "aten/tpu_limits.h"

#include "aten/backend.h"
#include "aten/dtypes.h"
#include "aten/fallback.h"
#include "aten/padding.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

bool reads_bits_of_doubles(const at::Tensor* tensor) {
  return real_type(value_of(*tensor)->type()->dtype) == DType::kF64 &&
         real_type(dtype_of(tensor->scalar_type())) != DType::kF64;
}

}  // namespace

bool stays_on_device(const ir::Fragment& fragment, const Signature& signature) {
  using ir::TpuRule;
  if (const TpuRule* rule = ir::find_rule(fragment.broken_rules, [](const TpuRule& each) {
        return each.effect == TpuRule::Effect::kRefused;
      })) {
    const engine::Site site = signature.origin().site;
    warn_at(site,
            str("A TPU would refuse ", fragment.op_name, " ", site.describe(), ". ", rule->text));
  }
  if (switches().hardware != Hardware::kTpu || !fragment.callees.empty() ||
      ir::find_rule(fragment.broken_rules, std::mem_fn(&TpuRule::needs_host)) == nullptr) {
    return true;
  }
  // A fallback is made of copies.
  return fragment.op_name == "aten::copy_" &&
         std::ranges::none_of(signature.tensors(), reads_bits_of_doubles);
}

bool retype_doubles_on_host(c10::ArrayRef<const at::Tensor*> tensors) {
  if (switches().hardware != Hardware::kTpu) return false;
  const auto* found = std::ranges::find_if(tensors, reads_bits_of_doubles);
  if (found == tensors.end()) return false;
  const at::Tensor& tensor = **found;
  const engine::Hold doubles = value_of(tensor);
  const int64_t size = unpadded_type(*doubles.ref()).bytes();
  std::vector<std::byte> bytes(size);
  note_fallback("aten::view.dtype",
                "reads the bits of float64 numbers, which a TPU cannot, so they pass through the "
                "host.");
  read_elements(tensor.device().index(), doubles, bytes);
  // Booleans and narrow floats would not keep every pattern of bits.
  const DType dtype = tensor.element_size() == 8 ? DType::kI64 : DType::kI32;
  const auto type = std::make_shared<const Type>(Type{dtype, {size / size_of(dtype)}});
  contents_of(tensor).replace(doubles.ref().get(),
                              runtime().device(tensor.device().index()).upload(type, bytes.data()));
  return true;
}

}  // namespace torus::aten
