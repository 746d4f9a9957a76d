// The ops that make tensors or change their metadata. None of them computes anything.

#include "aten/tensors.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "aten/backend.h"
#include "aten/dtypes.h"
#include "aten/storage.h"
#include "ops/strides.h"

namespace torus::aten {
namespace {

bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

template <class Make>
at::Tensor make_empty(std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                      std::optional<c10::Device> device, std::optional<bool> pin_memory,
                      const Make& make) {
  TORCH_CHECK(layout.value_or(c10::kStrided) == c10::kStrided, "The TPU has only strided tensors.");
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned.");
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  dtype_of(type);
  const c10::DeviceGuard guard(device.value_or(c10::Device(kDeviceType)));
  at::Tensor tensor = make(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), type);
  // This is the moment at which the storage's natural shape is known.
  value_of(tensor);
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return make_empty(dtype, layout, device, pin_memory, [&](auto keys, auto type) {
    return at::detail::empty_generic(sizes, allocator(), keys, type, format);
  });
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "Strides cannot be negative, but got ", strides);
  return make_empty(dtype, layout, device, pin_memory, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(sizes, strides, allocator(), keys, type);
  });
}

void grow_storage_for(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const size_t needed = at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (needed > self.storage().nbytes())
    resize_storage(self.storage(), static_cast<int64_t>(needed));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  grow_storage_for(self, sizes,
                   sizes == self.sizes() && !format ? self.strides().vec()
                                                    : ops::contiguous_strides(sizes.vec()),
                   self.storage_offset());
  if (sizes != self.sizes()) self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema demands it.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const Dims given = strides.empty() ? ops::contiguous_strides(sizes.vec()) : strides.vec();
  at::native::checkSetStorage<int64_t>(self, std::move(storage), offset, sizes, given);
  grow_storage_for(self, sizes, given, offset);
  at::native::setStrided<int64_t>(self, sizes, given, offset);
  // `torch.load` uploads bytes and only then says what they are. Uploading them again in their own
  // type spares every later op a conversion that is costly on a TPU.
  const engine::Hold value = contents_of(self).get();
  if (value && !value->fill() && value->type()->dtype == DType::kU8 && self.itemsize() > 1 &&
      fills_storage(self)) {
    self.tensor_data().copy_(self.cpu());
  }
  return self;
}

at::Tensor& set_to_nothing(at::Tensor& self) {
  return set_storage(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

// Without this, `Module.to` would replace parameters, which unties tied weights.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || on_device(tensor)) &&
           tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested();
  };
  return (dense(self) && dense(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const Contents& old = Contents::of(storage.data_ptr());
  if (bytes == old.bytes()) return;
  c10::DataPtr resized = allocate(old.device(), bytes);
  Contents::of(resized).set_role(old.role());

  const engine::Hold value = old.get();
  if (const int64_t kept = std::min(bytes, old.bytes()); value && kept > 0) {
    const DType stored = value->type()->dtype;
    const DType dtype = bytes % size_of(stored) == 0 ? stored : DType::kU8;
    const auto options = at::TensorOptions(storage.device()).dtype(scalar_type_of(dtype));
    const int64_t count = kept / size_of(dtype);
    const at::Tensor copy = at::empty({bytes / size_of(dtype)}, options);
    copy.narrow(0, 0, count).copy_(at::empty({0}, options).set_(storage, 0, {count}));
    Contents::of(resized).set(value_of(copy));
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("resize_", TORCH_FN(resize));
  m.impl("set_", TORCH_FN(set_to_nothing));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));

  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));

  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));
  // Every clone of ours shares until it is written.
  m.impl("_lazy_clone", [](const at::Tensor& self) { return self.clone(); });
  // All streams share one order, so memory is never reused early.
  m.impl("record_stream", [](at::Tensor& /*self*/, c10::Stream /*stream*/) {});
}

}  // namespace torus::aten
