#include "engine/audit.h"

#include <algorithm>
#include <numeric>

#include "engine/replay.h"

namespace torus::engine {
namespace {

/// Whether a device may round to bfloat16 or less anywhere in it.
bool is_coarse(const Plan& plan) {
  const auto is_narrow = [](const TypeRef& type) {
    return is_float(type->dtype) && type->dtype < DType::kF32;
  };
  return std::ranges::any_of(plan.steps, [&](const ir::FragmentRef& step) {
    return std::ranges::any_of(step->parameters, is_narrow) ||
           std::ranges::any_of(step->results, is_narrow) ||
           std::ranges::count(step->products, 1, &ir::Product::passes) > 0;
  });
}

/// Scrambles the last bits of each float that uses them, as another device's roundings would. Whole
/// numbers, infinities and zeros do not, and stay.
void disturb(HostArray& array, bool is_coarse) {
  const DType part = real_type(array.type.dtype);
  if (!is_float(part) || array.type.dims.empty()) return;
  const int bits = part == DType::kF64 ? 24 : part != DType::kF32 ? 1 : is_coarse ? 16 : 10;
  const uint64_t last = (uint64_t{1} << bits) - 1;
  const auto size = static_cast<size_t>(size_of(part));
  for (size_t at = 0; at < array.bytes.size(); at += size) {
    uint64_t word = 0;
    std::memcpy(&word, &array.bytes[at], size);
    if ((word & last) != 0) word ^= mix(0, at) & last;
    std::memcpy(&array.bytes[at], &word, size);
  }
}

}  // namespace

class Audit::Comparison {
 public:
  Comparison(Audit& audit, const Place& place, const Program& program, const Bindings& bindings,
             std::span<PJRT_Buffer* const> arguments)
      : audit_(audit),
        device_(place),
        host_{audit.client_, audit.client_.devices().at(0), audit.compiler_},
        program_(program),
        plan_(program.plan),
        sites_(bindings.sites),
        is_coarse_(is_coarse(plan_)) {
    const auto download = [&](const Type& type) {
      given_.push_back(HostArray::of(place.client.plugin(), arguments[given_.size()], type));
    };
    for (const ValueRef& input : bindings.inputs) {
      download(input->fill() ? Type{input->type()->dtype, {}} : *input->type());
    }
    for (const Scalar& scalar : bindings.scalars) download({scalar.dtype, {}});
    run_fused(bindings, arguments);
  }

  std::optional<Remark> first_difference() {
    if (!differs_plainly()) return std::nullopt;

    // Where rounding alone moves a result far, as in a sum that cancels, so may the device.
    std::vector<HostArray> disturbed = given_;
    for (HostArray& array : disturbed) disturb(array, is_coarse_);
    Replay exact(host_, program_, given_);
    Replay rough(host_, program_, disturbed);
    Replay alone(device_, program_, given_);
    std::optional<Remark> at_op;
    int32_t slot = 0;
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      const std::vector<HostArray> expected = exact.advance();
      const std::vector<HostArray> moved = rough.advance();
      const std::vector<HostArray> unfused = alone.advance();
      for (size_t i = 0; i < expected.size(); ++i, ++slot) {
        const double allowed = tolerance(expected[i]) + 8 * distance(moved[i], expected[i]);
        if (const double error = distance(unfused[i], expected[i]); error > allowed && !at_op) {
          at_op = remark(step, "", error, expected[i]);
        }
        if (const double error = fused_error(slot, expected[i]); error > allowed) {
          return at_op.value_or(remark(step, "fused with the ops around it, ", error, expected[i]));
        }
      }
    }
    return std::nullopt;
  }

 private:
  void run_fused(const Bindings& bindings, std::span<PJRT_Buffer* const> arguments) {
    const int64_t checks = plan_.checked_steps();
    std::vector<int64_t> spared(arguments.size());
    std::iota(spared.begin(), spared.end(), 0);
    const pjrt::Execution run = program_.executable.get().execute(
        device_.device, arguments, plan_.outputs.size() + (checks > 0 ? 1 : 0), 0, spared);
    run.done.wait();
    for (size_t i = 0; i < plan_.outputs.size(); ++i) {
      fused_[plan_.outputs[i]] = HostArray::of(device_.client.plugin(), run.outputs[i].get(),
                                               *bindings.outputs[i]->type());
    }
    if (checks == 0) return;
    std::vector<int64_t> statuses(2 * checks);
    run.outputs.back().read(1, std::as_writable_bytes(std::span(statuses)));
    for (int64_t i = 0; i < checks; ++i) require(statuses[2 * i] == 0, "it raised an error");
  }

  bool differs_plainly() {
    Replay exact(host_, program_, given_);
    int32_t slot = 0;
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      for (const HostArray& expected : exact.advance()) {
        const double error = fused_error(slot++, expected);
        if (error > 0 && error > tolerance(expected)) return true;
      }
    }
    return false;
  }

  double distance(const HostArray& a, const HostArray& b = {}) const {
    return audit_.distance_(a.type, a.bytes, b.bytes);
  }

  /// 0 for a result that the program does not keep.
  double fused_error(int32_t slot, const HostArray& expected) const {
    const auto found = fused_.find(slot);
    return found == fused_.end() ? 0 : distance(found->second, expected);
  }

  double tolerance(const HostArray& expected) const {
    return is_inexact(expected.type.dtype) ? (is_coarse_ ? 3e-2 : 1e-3) * distance(expected) : 0;
  }

  Remark remark(size_t step, std::string_view how, double error, const HostArray& expected) const {
    return {sites_[step], str(how, plan_.steps[step]->op_name, " is off by ", error,
                              " in a result whose largest number is ", distance(expected))};
  }

  Audit& audit_;
  Place device_;
  Place host_;
  const Program& program_;
  const Plan& plan_;
  const std::vector<Site>& sites_;
  bool is_coarse_;
  std::vector<HostArray> given_;
  /// By slot.
  std::map<int32_t, HostArray> fused_;
};

Audit::Audit(AuditSettings settings)
    : client_(pjrt::Plugin::load(settings.plugin_path), {}),
      compiler_(client_, std::move(settings.compiler), stats_),
      distance_(settings.distance) {}

void Audit::check(const Place& place, const Program& program, const Bindings& bindings,
                  std::span<PJRT_Buffer* const> arguments) {
  constexpr size_t kLongestCause = 200;
  try {
    require(!bindings.joint, "it has a collective");
    const auto difference =
        Comparison(*this, place, program, bindings, arguments).first_difference();
    const std::lock_guard lock(mutex_);
    summary_.agreed += difference ? 0 : 1;
    if (difference) summary_.differed.push_back(*difference);
  } catch (const std::exception& error) {
    const std::lock_guard lock(mutex_);
    summary_.unchecked.push_back({bindings.sites[costliest_of(program.plan.steps)],
                                  std::string(error.what()).substr(0, kLongestCause)});
  }
}

Audit::Summary Audit::summary() {
  const std::lock_guard lock(mutex_);
  return summary_;
}

}  // namespace torus::engine
