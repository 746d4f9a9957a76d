#include "aten/tape.h"

#include <c10/core/GradMode.h>

#include <bit>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/dtypes.h"
#include "aten/generator.h"
#include "aten/storage.h"
#include "engine/timeline.h"

namespace torus::aten {
namespace {

thread_local Tape::Recorder* open_recorder = nullptr;

bool is_ordinary(const at::Tensor& tensor) {
  return tensor.defined() && on_device(tensor) && tensor.layout() == c10::kStrided &&
         !tensor.is_nested() && !tensor._is_zerotensor() && tensor.has_storage();
}

/// The position at which `address` first came up.
uint64_t first_seen(std::unordered_map<const void*, uint64_t>& seen, const void* address,
                    size_t position) {
  return seen.try_emplace(address, position).first->second;
}

}  // namespace

std::optional<Signature::Key> Tape::key_for(const IValues& arguments) {
  if (switches().mode == engine::Mode::kDebug || Capture::current() != nullptr ||
      c10::GradMode::is_enabled()) {
    return std::nullopt;
  }
  const Digest& call = CompiledCall::current()->digest();
  const bool is_in_lockstep = runtime().device(current_device()).is_in_lockstep();
  Signature::Key key{Signature::settings(), call.low, call.high, is_in_lockstep ? 1U : 0U,
                     static_cast<uint64_t>(current_device()) << 1 | (in_backward() ? 1 : 0)};
  std::unordered_map<const void*, uint64_t> seen(3 * arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    key.push_back(argument.isTensor() ? 0 : argument.isInt() ? 1 : 2);
    if (argument.isInt()) {
      key.push_back(argument.toInt());
    } else if (argument.isDouble()) {
      key.push_back(std::bit_cast<uint64_t>(argument.toDouble()));
    } else if (argument.isTensor() && is_ordinary(argument.toTensor()) &&
               argument.toTensor().device().index() == current_device()) {
      const at::Tensor& tensor = argument.toTensor();
      const engine::Hold value = value_of(tensor);
      Signature::add_layout(key, tensor, *value.ref());
      key.append({static_cast<uint64_t>(tensor.storage_offset()),
                  first_seen(seen, tensor.unsafeGetTensorImpl(), i),
                  first_seen(seen, &contents_of(tensor), i),
                  first_seen(seen, value.ref().get(), i)});
    } else {
      return std::nullopt;
    }
  }
  return key;
}

engine::Op Tape::op_for(const Step& step, std::vector<engine::Hold>& values) const {
  engine::Op op{.fragment = step.fragment,
                .site = step.site,
                .foreach_call = step.foreach_call,
                .region = CompiledCall::current()->region(),
                .joint = step.joint ? step.joint->again() : nullptr};
  op.site.call = engine::Timeline::current_call();
  for (const Slot input : step.inputs) op.inputs.push_back(values[input]);
  for (const auto& [output, old] : step.writes) op.writes.push_back({output, values[old]});
  for (const engine::Scalar& scalar : step.scalars) op.scalars.push_back(scalar);
  if (step.random_words > 0) {
    const Draw taken = draw(std::nullopt, device_, step.random_words);
    for (const auto& [position, source] : step.random_scalars) {
      op.scalars[position] = random_scalar(taken, source, step.scalars[position].dtype);
    }
  }
  for (const Made& output : step.outputs) {
    const engine::ValueRef& value =
        op.outputs.push_back(std::make_shared<engine::Value>(output.type, output.padding));
    values[output.slot] = engine::Hold(value);
  }
  return op;
}

IValues Tape::play(const IValues& arguments) const {
  std::vector<c10::Storage> storages;
  storages.reserve(storages_.size());
  for (const NewStorage& storage : storages_)
    storages.push_back(make_storage(device_, storage.bytes));

  std::vector<engine::Hold> values(slots_);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor()) values[i] = value_of(arguments[i].toTensor());
  }
  for (const auto& [slot, value] : constants_) values[slot] = value;

  engine::Device& device = runtime().device(device_);
  const int64_t phase = Origin::current().phase;
  for (const Step& step : steps_) {
    device.record(op_for(step, values), std::max(switches().mode.load(), engine::Mode::kFused),
                  phase);
  }
  for (const auto& [argument, slot] : writes_) {
    contents_of(arguments[argument].toTensor()).set(values[slot]);
  }
  for (size_t i = 0; i < storages.size(); ++i) {
    Contents::of(storages[i].data_ptr()).set(values[storages_[i].value]);
  }
  return results_from(arguments, storages);
}

IValues Tape::results_from(const IValues& arguments,
                           const std::vector<c10::Storage>& storages) const {
  IValues results;
  results.reserve(results_.size());
  for (const auto& [constant, storage, is_argument, view] : results_) {
    if (!storage || is_argument) {
      results.push_back(storage ? arguments[*storage] : constant);
      continue;
    }
    const at::Tensor* base = *storage >= 0 ? &arguments[*storage].toTensor() : nullptr;
    const at::Tensor tensor =
        make_tensor(base != nullptr ? base->storage() : storages[~*storage],
                    scalar_type_of(view.dtype), view.sizes, view.strides, view.offset);
    tensor._set_conj(view.conjugated);
    tensor._set_neg(view.negated);
    // Autograd then notices if what it saved is changed through the argument.
    if (base != nullptr && !base->is_inference() && !tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->set_version_counter(
          base->unsafeGetTensorImpl()->version_counter());
    }
    results.emplace_back(tensor);
  }
  return results;
}

Tape::Recorder::Recorder(IValues arguments, bool is_traced)
    : outer_(open_recorder), arguments_(std::move(arguments)), is_traced_(is_traced) {
  tape_.device_ = current_device();
  for (const c10::IValue& argument : arguments_) {
    if (!argument.isTensor()) {
      add_slot(nullptr);
      continue;
    }
    const at::Tensor& tensor = argument.toTensor();
    storages_.try_emplace(&contents_of(tensor), add_slot(value_of(tensor).ref()));
    own_storages_.insert(&contents_of(tensor));
  }
  open_recorder = this;
}

Tape::Recorder::~Recorder() { open_recorder = outer_; }

Tape::Recorder* Tape::Recorder::current() { return open_recorder; }

void Tape::Recorder::spoil() {
  if (open_recorder != nullptr) open_recorder->spoiled_ = true;
}

void Tape::Recorder::note_new(const Contents& contents) {
  if (open_recorder != nullptr) open_recorder->own_storages_.insert(&contents);
}

void Tape::Recorder::note_use(const Contents& contents) {
  const Recorder* open = open_recorder;
  if (open != nullptr && !open->is_traced_ && !open->own_storages_.contains(&contents)) spoil();
}

Tape::Slot Tape::Recorder::add_slot(const engine::ValueRef& value) {
  slots_.try_emplace(value.get(), tape_.slots_);
  values_.push_back(value);
  return tape_.slots_++;
}

Tape::Slot Tape::Recorder::slot_of(const engine::Hold& value, bool is_table) {
  if (const auto found = slots_.find(value.ref().get()); found != slots_.end())
    return found->second;
  // Anything else came from the host, and may not be the same next time.
  spoiled_ = spoiled_ || !(is_table || value->fill());
  return tape_.constants_.emplace_back(add_slot(value.ref()), value).first;
}

void Tape::Recorder::add(const engine::Op& op, const ops::Recipe& recipe, c10::DeviceIndex device) {
  if (device != tape_.device_) spoil();
  Step step{.fragment = op.fragment,
            .scalars = {op.scalars.begin(), op.scalars.end()},
            .site = op.site,
            .foreach_call = op.foreach_call,
            .joint = op.joint,
            .random_words = recipe.random_words};
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    step.inputs.push_back(slot_of(op.inputs[i], recipe.inputs[i] < 0));
  }
  for (const auto& [output, old] : op.writes) step.writes.emplace_back(output, slot_of(old));
  for (size_t i = 0; i < recipe.scalars.size(); ++i) {
    if (is_random(recipe.scalars[i].source))
      step.random_scalars.emplace_back(i, recipe.scalars[i].source.index);
  }
  for (const engine::ValueRef& output : op.outputs) {
    step.outputs.push_back({add_slot(output), output->type(), output->padding()});
  }
  tape_.steps_.push_back(std::move(step));
}

void Tape::Recorder::add_result(const c10::IValue& result) {
  if (!result.isTensor()) return tape_.results_.push_back({.constant = result});
  const at::Tensor& tensor = result.toTensor();
  if (!is_ordinary(tensor) || tensor.device().index() != tape_.device_) return spoil();

  const auto same = std::ranges::find_if(arguments_, [&](const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().is_same(tensor);
  });
  if (same != arguments_.end()) {
    return tape_.results_.push_back({.storage = same - arguments_.begin(), .is_argument = true});
  }
  const Contents& contents = contents_of(tensor);
  const auto [storage, added] =
      storages_.try_emplace(&contents, ~static_cast<int32_t>(tape_.storages_.size()));
  if (added) tape_.storages_.push_back({contents.bytes(), slot_of(value_of(tensor))});
  tape_.results_.push_back({.storage = storage->second, .view = view_of(tensor)});
}

std::shared_ptr<const Tape> Tape::Recorder::finish(const IValues& results) {
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (!arguments_[i].isTensor()) continue;
    const engine::Hold value = value_of(arguments_[i].toTensor());
    if (value.ref() == values_[i]) continue;
    tape_.writes_.emplace_back(i, slot_of(value));
    // A tape replaces whole storages, and another thread may be writing to the rest of this one.
    if (!fills_storage(arguments_[i].toTensor())) spoil();
  }
  for (const c10::IValue& result : results) add_result(result);
  return spoiled_ ? nullptr : std::make_shared<const Tape>(std::move(tape_));
}

}  // namespace torus::aten
