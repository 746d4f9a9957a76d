#include "aten/signature.h"

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/ones.h>

#include <bit>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/dtypes.h"
#include "aten/fallback.h"
#include "aten/numbers.h"
#include "aten/padding.h"
#include "aten/precision.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

using ops::Passing;

// Each argument's words begin with one of these, so that no two calls share a key.
enum Tag : uint8_t {
  kNone,
  kTensor,
  kHostTensor,
  kData,
  kList,
  kInteger,
  kReal,
  kComplex,
  kText,
  kOther
};

constexpr uint64_t tagged(Tag tag, uint64_t detail = 0) { return detail << 8 | tag; }

void add_text(Signature::Key& key, const std::string& text) {
  key.push_back(tagged(kText, text.size()));
  key.append(text.begin(), text.end());
}

template <class... Flags>
uint64_t flags(Flags... each) {
  uint64_t bits = 0;
  ((bits = bits << 1 | (each ? 1 : 0)), ...);
  return bits;
}

bool is_absent(const c10::IValue& argument, Passing passing) {
  return argument.isNone() || (argument.isTensor() && !argument.toTensor().defined()) ||
         (passing == Passing::kFactor && argument.isInt() && argument.toInt() == 1);
}

uint64_t settings_with(ir::Precision precision) {
  return static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 16 |
         static_cast<uint64_t>(precision) << 8 |
         flags(switches().dynamic_shapes.load(), switches().poison_padding.load());
}

at::Tensor one_element(const at::Tensor& tensor) {
  return at::ones(Dims(tensor.dim() > 0 ? 1 : 0, 1), tensor.scalar_type());
}

bool names_dtype(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.real_type())->kind() ==
         c10::TypeKind::ScalarTypeType;
}

ops::Argument static_argument(const c10::IValue& argument, const c10::Argument& declared) {
  if (names_dtype(declared)) return dtype_of(argument.toScalarType());
  if (argument.isString()) return argument.toStringRef();
  if (argument.isDoubleList()) return argument.toDoubleVector();
  if (argument.isList()) {
    Dims numbers;
    for (const c10::IValue& element : argument.toListRef()) {
      ops::supported_if(element.isInt() || element.isBool());
      numbers.push_back(element.toScalar().toLong());
    }
    return numbers;
  }
  const c10::Scalar number = argument.toScalar();
  ops::supported_if(!number.isComplex() && number.type() != c10::ScalarType::UInt64);
  const bool integral = !number.isFloatingPoint();
  return ops::Number{number.toDouble(), integral ? number.toLong() : 0, integral};
}

bool holds_tensors(const c10::Argument& declared) {
  return declared.type()->isSubtypeOf(*c10::ListType::ofTensors()) ||
         declared.type()->isSubtypeOf(*c10::ListType::ofOptionalTensors());
}

}  // namespace

Binding::Binding(c10::OperatorHandle op, c10::OperatorHandle written_for, const ops::Lowering& body)
    : overload(std::move(op)), functional(std::move(written_for)), lowering(body) {
  const auto& arguments = overload.schema().arguments();
  in_place = !overload.schema().returns().empty() &&
             overload.schema().is_mutable({c10::SchemaArgType::input, 0});
  for (int32_t i = 0; i < std::ssize(arguments); ++i) {
    const std::string& name = arguments[i].name();
    if (name == "generator") {
      generator = i;
    } else if (name == "device") {
      device = i;
    } else if (name != "layout" && name != "pin_memory" && name != "non_blocking") {
      (positions.size() < lowering.passing.size() ? positions : unknown).push_back(i);
    }
  }
  TORCH_CHECK(positions.size() == lowering.passing.size(),
              "The lowering has too many parameters for ", overload.schema());
}

size_t Signature::KeyHash::operator()(const Key& key) const {
  uint64_t state = 0;
  for (const uint64_t word : key) state = state * 0x100000001b3ULL + word;
  return mix(0, state);
}

uint64_t Signature::settings() {
  return settings_with(float32_precision(/*of_convolution=*/false)) << 8 |
         static_cast<uint64_t>(float32_precision(/*of_convolution=*/true));
}

Signature::Signature(const Binding& binding, c10::ArrayRef<c10::IValue> arguments)
    : binding_(binding),
      arguments_(arguments),
      origin_(Origin::current()),
      check_nans_(switches().mode == engine::Mode::kDebug && switches().check_nans) {
  if (binding.lowering.uses_precision) {
    precision_ = float32_precision(binding.lowering.is_convolution);
  }
  key_.push_back(settings_with(precision_));
  // What changes is learned for each line, so each line has recipes of its own.
  const CompiledCall* compiled = CompiledCall::current();
  key_.push_back(uint64_t{origin_.site.id} << 8 |
                 flags(origin_.site.backward, origin_.foreach_call != 0,
                       Capture::current() != nullptr, check_nans_, compiled != nullptr));
  if (compiled != nullptr) key_.append({compiled->digest().low, compiled->digest().high});
  key_.push_back(engine::Strand::current()->slot());
  for (size_t i = 0; i < binding.positions.size(); ++i) {
    add_argument(arguments[binding.positions[i]], binding.lowering.passing[i],
                 i > 0 || !binding.in_place);
  }
  for (const int32_t position : binding.unknown) add_static(arguments[position]);
  if (device_ < 0) {
    const bool named = binding.device >= 0 && arguments[binding.device].isDevice();
    device_ =
        named ? resolve_device(arguments[binding.device].toDevice().index()) : current_device();
  }
  in_lockstep_ = runtime().device(device_).is_in_lockstep();
  // Each device learns for itself too, as if its thread were a process.
  key_[1] |= uint64_t{static_cast<uint8_t>(device_)} << 56 | flags(in_lockstep_) << 48;
  key_.append(ranges_);
}

void Signature::add_argument(const c10::IValue& argument, Passing passing, bool may_be_on_host) {
  if (is_absent(argument, passing)) {
    key_.push_back(tagged(kNone));
  } else if (argument.isTensor()) {
    add_tensor(argument.toTensor(), may_be_on_host);
  } else if (passing != Passing::kStatic) {
    const c10::Scalar number = argument.toScalar();
    ranges_.push_back(range_of(number));
    key_.push_back(tagged(kData, static_cast<uint64_t>(number.type())));
  } else {
    add_static(argument);
  }
}

void Signature::add_tensor(const at::Tensor& tensor, bool may_be_on_host) {
  const auto dtype = static_cast<uint64_t>(tensor.scalar_type());
  if (may_be_on_host && tensor.is_cpu() && tensor.dim() == 0) {
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    ranges_.push_back(range_of(number_in(tensor)));
    return key_.push_back(tagged(kHostTensor, dtype << 1 | (wrapped ? 1 : 0)));
  }
  const c10::Device device = tensor.device();
  TORCH_CHECK(device.is_privateuseone() && (device_ < 0 || device_ == device.index()),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              c10::Device(kDeviceType, device_ < 0 ? current_device() : device_), " and ", device,
              "! (in ", binding_.overload.schema().name(), ")");
  device_ = device.index();
  tensors_.push_back(&tensor);
  values_.push_back(value_of(tensor));
  add_layout(key_, tensor, *values_.back().ref());
}

void Signature::add_layout(Key& key, const at::Tensor& tensor, const engine::Value& value) {
  const Type& stored = *value.type();
  const uint64_t kind = flags(value.fill().has_value(), value.padding() != nullptr,
                              tensor.is_conj(), tensor.is_neg());
  key.push_back(tagged(kTensor, static_cast<uint64_t>(tensor.dim()) << 40 |
                                    stored.dims.size() << 24 |
                                    static_cast<uint64_t>(stored.dtype) << 16 |
                                    static_cast<uint64_t>(tensor.scalar_type()) << 8 | kind));
  for (const c10::IntArrayRef numbers :
       {tensor.sizes(), tensor.strides(), c10::IntArrayRef(stored.dims)}) {
    key.append(numbers.begin(), numbers.end());
  }
  if (!value.padding()) return;
  key.push_back(tensor.storage_offset());
  for (const bounds::Axis& axis : *value.padding()) {
    key.push_back(axis.size());
    for (const bounds::Factor& factor : axis) {
      key.append({static_cast<uint64_t>(factor.size),
                  factor.varies() ? static_cast<uint64_t>(factor.room) : 0});
    }
  }
}

void Signature::add_static(const c10::IValue& argument) {
  if (argument.isInt() || argument.isBool()) {
    key_.append({tagged(kInteger, argument.isBool() ? 1 : 0),
                 static_cast<uint64_t>(argument.toScalar().toLong())});
  } else if (argument.isDouble()) {
    key_.append({tagged(kReal), std::bit_cast<uint64_t>(argument.toDouble())});
  } else if (argument.isComplexDouble()) {
    const c10::complex<double> number = argument.toComplexDouble();
    key_.append({tagged(kComplex), std::bit_cast<uint64_t>(number.real()),
                 std::bit_cast<uint64_t>(number.imag())});
  } else if (argument.isString()) {
    add_text(key_, argument.toStringRef());
  } else if (argument.isList()) {
    key_.push_back(tagged(kList, argument.toListRef().size()));
    for (const c10::IValue& element : argument.toListRef())
      add_argument(element, Passing::kStatic, false);
  } else if (argument.isNone()) {
    key_.push_back(tagged(kNone));
  } else {
    // Such as an integer beyond int64. A tensor is here only if the lowering does not know of it.
    key_.push_back(tagged(kOther));
    add_text(key_, argument.isTensor() ? "tensor" : c10::str(argument.tagKind(), ' ', argument));
  }
}

bool Signature::suits(const ops::Recipe& recipe) const {
  if (recipe.history) {
    // Fixing a size again is not worth recompiling a whole graph.
    if (CompiledCall::current() == nullptr)
      recipe.history->note_use(runtime().device(device_).turn());
    if (recipe.history->version() != recipe.history_version) return false;
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const ops::Access& access = recipe.accesses[i];
    const int64_t offset = tensors_[i]->storage_offset();
    if (offset != access.view().offset && !access.admits(offset)) return false;
  }
  return true;
}

void Signature::describe_to(ops::Call& call) const {
  call.default_float = dtype_of(c10::get_default_dtype_as_scalartype());
  call.float32_precision = precision_;
  call.is_in_backward = origin_.site.backward;
  call.sizes_change = std::ranges::any_of(
      values_, [](const engine::Hold& value) { return bool(value->padding()); });
  if (binding_.lowering.pointwise != ops::Pointwise::kNo) {
    // A pointwise op's dtypes and their errors do not depend on sizes, so one element tells them.
    call.result_dtype = dtype_of(
        rehearse(binding_.functional, arguments_, one_element)[0].toTensor().scalar_type());
  }
  if (!binding_.lowering.promotes && binding_.lowering.pointwise != ops::Pointwise::kCommon) return;

  at::native::ResultTypeState promotion;
  for (const c10::IValue& argument : arguments_) {
    if (argument.isTensor() && argument.toTensor().defined())
      promotion = at::native::update_result_type_state(argument.toTensor(), promotion);
    if (argument.isScalar())
      promotion = at::native::update_result_type_state(argument.toScalar(), promotion);
  }
  call.common_dtype = dtype_of(at::native::result_type(promotion));
}

std::optional<bounds::Request> Signature::padding_request() const {
  if (Capture::current() != nullptr) return std::nullopt;
  const uint64_t op = mix(1, c10::toString(binding_.overload.operator_name()));
  bounds::Request request{
      .key =
          mix(mix(mix(op, origin_.site.id), flags(origin_.site.backward, in_lockstep_)), device_),
      .poison = switches().poison_padding};
  request.key = mix(request.key, engine::Strand::current()->slot());
  for (const engine::Hold& value : values_) {
    request.inputs.push_back({value->padding(), value->fill().has_value()});
  }

  bounds::Judge::Circumstances& circumstances = request.circumstances;
  circumstances.turn = runtime().device(device_).turn();
  if (const CompiledCall* compiled = CompiledCall::current()) {
    circumstances.hints = compiled->hints();
    circumstances.automatic = compiled->depends_on_data() && switches().dynamic_shapes;
    circumstances.hints_are_complete = !compiled->hints().empty();
    // Another graph may have other sizes that change on the same lines.
    request.key = mix(request.key, compiled->graph());
  } else {
    // A model has parameters of many sizes, and none of them changes.
    const bool on_parameter =
        origin_.foreach_call != 0 || (binding_.in_place && host().is_parameter(*tensors_[0]));
    circumstances.automatic = switches().dynamic_shapes && !on_parameter;
    if (!on_parameter) circumstances.hints = recent_hints(device_);
  }
  // What a rank has learned by itself, as from an evaluation, would set its programs apart.
  // Nor may a size that was learned before the switch went off spread after it.
  if (in_lockstep_ || (!switches().dynamic_shapes && CompiledCall::current() == nullptr)) {
    circumstances.automatic = false;
    std::erase_if(circumstances.hints, [](const bounds::Hint& hint) { return !hint.declared; });
  }
  // Integers are tokens, masks or positions. Once any length has changed, theirs are likely to.
  const bool on_integers =
      !tensors_.empty() && std::ranges::all_of(tensors_, [](const at::Tensor* tensor) {
        return c10::isIntegralType(tensor->scalar_type(), /*includeBool=*/true);
      });
  circumstances.readily = !circumstances.hints.empty() || (on_integers && circumstances.automatic &&
                                                           bounds::History::any_has_changed());
  return request;
}

std::optional<ops::Recipe> Signature::trace(const ops::Recipe* outgrown) const {
  ops::Tracer tracer;
  size_t next_tensor = 0;
  const auto read_next_tensor = [&] {
    const size_t i = next_tensor++;
    const int64_t offset = tensors_[i]->storage_offset();
    if (outgrown == nullptr) {
      const ops::Access first(view_of(*tensors_[i]), unpadded_type(*values_[i].ref()));
      // Each rank takes another part of a tensor, and their programs must be the same.
      const bool may_differ =
          in_lockstep_ && !values_[i]->padding() &&
          first.view().span() * tensors_[i]->element_size() < first.stored().bytes();
      return tracer.tensor(may_differ ? first.generalized(offset) : first);
    }
    const ops::Access& access = outgrown->accesses[i];
    return tracer.tensor(access.admits(offset) ? access : access.generalized(offset));
  };
  const auto& declared = binding_.overload.schema().arguments();
  const auto convert = [&](int32_t position, Passing passing) -> ops::Argument {
    const c10::IValue& argument = arguments_[position];
    if (is_absent(argument, passing)) return {};
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      return on_device(tensor) ? read_next_tensor()
                               : tracer.scalar(dtype_of(tensor.scalar_type()), position);
    }
    if (passing != Passing::kStatic)
      return tracer.scalar(dtype_of(argument.toScalar().type()), position);
    if (!holds_tensors(declared[position])) return static_argument(argument, declared[position]);
    ir::Values list;
    for (const c10::IValue& element : argument.toListRef()) {
      list.push_back(is_absent(element, passing) ? ir::Value() : read_next_tensor());
    }
    return list;
  };

  // A pointwise op is rehearsed whatever its numbers.
  const bool has_cpu_kernel =
      binding_.overload.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
  if (has_cpu_kernel && binding_.lowering.pointwise == ops::Pointwise::kNo &&
      has_unfit_number(binding_.overload.schema(), arguments_)) {
    rehearse(binding_.overload, arguments_, zeros_of_same_shape);
  }
  try {
    for (const int32_t position : binding_.unknown) {
      ops::supported_if(declared[position].default_value() == arguments_[position]);
    }
    std::vector<ops::Argument> converted;
    converted.reserve(binding_.positions.size());
    for (size_t i = 0; i < binding_.positions.size(); ++i) {
      converted.push_back(convert(binding_.positions[i], binding_.lowering.passing[i]));
    }
    describe_to(tracer.call());
    const ops::Tracer::Request wanted{.op_name = binding_.overload.schema().name(),
                                      .in_place = binding_.in_place,
                                      .check_nans = check_nans_,
                                      .padding = padding_request()};
    try {
      return tracer.trace(binding_.lowering, converted, wanted);
    } catch (const Error&) {
      // The CPU's kernel has the error that users know. If it has none, the gap is ours.
      if (!has_cpu_kernel) throw;
      rehearse(binding_.overload, arguments_, zeros_of_same_shape);
      return std::nullopt;
    }
  } catch (const ops::Unsupported&) {
    return std::nullopt;
  }
}

}  // namespace torus::aten
