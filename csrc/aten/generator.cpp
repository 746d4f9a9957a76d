#include "aten/generator.h"

#include <ATen/EmptyTensor.h>

#include <cstring>

#include "aten/backend.h"

namespace torus::aten {
namespace {

/// Counter-based. Its state is the seed and then the offset, 16 bytes, as DTensor expects.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "A TPU generator's state has ", sizeof state_,
                " bytes, but got ", state.numel());
    State given;
    std::memcpy(&given, state.data(), sizeof given);
    set_offset(given.offset);
    state_.seed = given.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, c10::ScalarType::Byte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed = 0;
    uint64_t offset = 0;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *new auto([] {
    std::vector<at::Generator> all;
    for (int i = 0; i < switches().device_count; ++i) {
      all.push_back(new_generator(static_cast<c10::DeviceIndex>(i)));
      all.back().seed();
    }
    return all;
  }());
  const auto index = static_cast<uint8_t>(resolve_device(device));
  // A worker may be seeded before it learns which index is its own.
  return generators[switches().own_device.load() ? 0 : index];
}

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(resolve_device(device));
}

Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device, uint64_t words) {
  at::Generator source = generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(source.device().type() == kDeviceType,
              "Expected a 'tpu' device type for generator but found '", source.device().type(),
              "'");
  thread_local int64_t last_turn = -1;
  thread_local uint64_t base = 0;
  const int64_t turn = runtime().device(device).turn();
  const std::lock_guard lock(source.mutex());
  if (std::exchange(last_turn, turn) != turn) base = source.get_offset();
  const Draw taken{source.current_seed(), source.get_offset(), base};
  source.set_offset(taken.offset + words);
  return taken;
}

}  // namespace torus::aten
