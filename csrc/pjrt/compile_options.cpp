#include "pjrt/compile_options.h"

namespace torus::pjrt {
namespace {

// Protobuf's wire format, for the few fields that we set.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string number_field(uint64_t field, int64_t value) {
  return varint(field << 3) + varint(static_cast<uint64_t>(value));
}

std::string bytes_field(uint64_t field, const std::string& value) {
  return varint(field << 3 | 2) + varint(value.size()) + value;
}

std::string option_override(const std::string& name, const Option& option) {
  if (const auto* text = std::get_if<std::string>(&option)) return bytes_field(1, *text);
  if (const auto* flag = std::get_if<bool>(&option)) return number_field(2, *flag ? 1 : 0);
  if (const auto* number = std::get_if<int64_t>(&option)) return number_field(3, *number);
  fail("the XLA option ", name, " cannot be a list");
}

}  // namespace

std::string encode_compile_options(const Options& xla_flags) {
  constexpr uint64_t kBuildOptions = 3;
  constexpr uint64_t kPortable = 4;
  constexpr uint64_t kOverrides = 7;
  constexpr uint64_t kDeviceOrdinal = 1;
  constexpr uint64_t kReplicas = 4;
  constexpr uint64_t kPartitions = 5;

  const std::string build =
      number_field(kDeviceOrdinal, -1) + number_field(kReplicas, 1) + number_field(kPartitions, 1);
  std::string bytes = bytes_field(kBuildOptions, build) + number_field(kPortable, 1);
  for (const auto& [name, option] : xla_flags) {
    bytes += bytes_field(kOverrides,
                         bytes_field(1, name) + bytes_field(2, option_override(name, option)));
  }
  return bytes;
}

}  // namespace torus::pjrt
