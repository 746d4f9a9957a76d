// Copies between the host and a device, and within one.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "aten/backend.h"
#include "aten/errors.h"
#include "aten/hollow.h"
#include "aten/operator.h"
#include "aten/padding.h"
#include "aten/recording.h"

namespace torus::aten {
namespace {

/// A storage this small is read whole and sliced on the host, which spares a program.
constexpr int64_t kSmallStorageBytes = 256 << 10;

bool is_plain(const at::Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && is_plain(a) &&
         is_plain(b) && (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

void copy_on_device(const at::Tensor& source, const at::Tensor& target) {
  // Whatever the dtype that the bytes are held in, as when a whole storage is copied.
  if (on_device(source) && same_bytes(source, target) && fills_storage(source) &&
      fills_storage(target)) {
    translating_errors([&] { overwrite(contents_of(target), value_of(source)); });
  } else {
    static Operator& copy = Operator::named("copy_");
    copy.call({target, source, false});
  }
}

void read_storage(const at::Tensor& source, const at::Tensor& host) {
  const auto bytes = is_hollow(host) ? std::span<std::byte>() : bytes_of(host);
  translating_errors([&] { read_elements(source.device().index(), value_of(source), bytes); });
}

/// The same elements on the CPU, with a storage of their own.
at::Tensor download(const at::Tensor& source) {
  const int64_t bytes = contents_of(source).bytes();
  if (bytes > kSmallStorageBytes && bytes > 2 * static_cast<int64_t>(source.nbytes())) {
    return download(source.clone(c10::MemoryFormat::Contiguous));
  }
  const ops::View view = view_of(source);
  TORCH_CHECK((view.offset + view.span()) * source.element_size() <= bytes, "A tensor of shape ",
              source.sizes(), " lies outside its storage of ", bytes, " bytes.");
  const at::Tensor storage = at::empty({bytes}, at::kByte);
  read_storage(source, storage);
  at::Tensor host = at::empty({0}, source.scalar_type())
                        .set_(storage.storage(), view.offset, view.sizes, view.strides);
  host._set_conj(view.conjugated);
  host._set_neg(view.negated);
  return host;
}

void copy_to_host(const at::Tensor& source, const at::Tensor& target) {
  if (target.is_cpu() && fills_storage(source) && same_bytes(source, target)) {
    read_storage(source, target);
  } else {
    target.copy_(download(source));
  }
}

void copy_from_host(const at::Tensor& source, const at::Tensor& target) {
  // A single number travels as a scalar argument, and costs no transfer of its own.
  if (source.numel() == 1 && source.dim() <= target.dim()) {
    return copy_on_device(source.resolve_conj().resolve_neg().reshape({}), target);
  }
  if (!fills_storage(target) || !is_plain(target) || source.sizes() != target.sizes()) {
    const at::Tensor staged = at::empty(source.sizes(), target.options());
    copy_from_host(source, staged);
    return copy_on_device(staged, target);
  }
  const at::Tensor host =
      same_bytes(source, target)
          ? source
          : at::empty_strided(target.sizes(), target.strides(), target.scalar_type()).copy_(source);
  contents_of(target).set(translating_errors([&] {
    return upload_elements(target.device().index(), view_of(target).stored_type(), host);
  }));
}

// Both directions finish with the host's memory before they return, so `non_blocking` is moot.
at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  if (source.device() == target.device()) {
    copy_on_device(source, target);
  } else if (source.numel() == 0 || target.numel() == 0) {
    source.expand(target.sizes());  // There is only the shape to check.
  } else if (!on_device(target)) {
    copy_to_host(source, target);
  } else {
    copy_from_host(source.cpu(), target);
  }
  return target;
}

c10::Scalar item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "A tensor with no elements cannot be converted to a scalar.");
  return download(self.as_strided({}, {})).item();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_local_scalar_dense", TORCH_FN(item));
}

// Our copies apply the lazy bits themselves. PyTorch's own handling would call `copy_` for ever.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace torus::aten
