#include "aten/storage.h"

#include "aten/backend.h"
#include "aten/dtypes.h"

namespace torus::aten {

ops::View view_of(const at::TensorBase& tensor) {
  return {.dtype = dtype_of(tensor.scalar_type()),
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .offset = tensor.storage_offset(),
          .conjugated = tensor.is_conj(),
          .negated = tensor.is_neg()};
}

bool fills_storage(const at::TensorBase& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.numel() * tensor.element_size() == contents_of(tensor).bytes();
}

engine::Hold value_of(const at::TensorBase& tensor) {
  Contents& contents = contents_of(tensor);
  if (engine::Hold value = contents.get()) return value;

  Type type{DType::kU8, {contents.bytes()}};
  if (fills_storage(tensor)) {
    type = view_of(tensor).stored_type();
  } else if (contents.bytes() % tensor.element_size() == 0) {
    type = {dtype_of(tensor.scalar_type()), {contents.bytes() / tensor.element_size()}};
  }
  const engine::Scalar zero{type.dtype};
  engine::Hold value(
      std::make_shared<engine::Value>(std::make_shared<const Type>(std::move(type)), zero));
  value->is_blank = true;
  return contents.replace(nullptr, value) ? value : value_of(tensor);
}

c10::Storage make_storage(c10::DeviceIndex device, int64_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               allocate(device, bytes), allocator(), true);
}

at::TensorBase make_tensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                           c10::IntArrayRef strides, int64_t offset) {
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace torus::aten
