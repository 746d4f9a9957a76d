#include "pjrt/compile_options.h"

namespace torus::pjrt {
namespace {

// Fields of CompileOptionsProto, and of the build options within it.
constexpr uint64_t kBuildOptions = 3;
constexpr uint64_t kPortable = 4;
constexpr uint64_t kDeviceOrdinal = 1;
constexpr uint64_t kReplicas = 4;
constexpr uint64_t kPartitions = 5;
constexpr uint64_t kDeviceAssignment = 9;
constexpr uint64_t kProcessCount = 23;
constexpr uint64_t kMemoryFittingLevel = 25;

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
  // A field that is left out arrives as 0, and not as XLA's default.
  constexpr int64_t kEffortO2 = 29;
  const std::string build = number_field(kDeviceOrdinal, -1) + number_field(kReplicas, 1) +
                            number_field(kPartitions, 1) + number_field(kProcessCount, 1) +
                            number_field(kMemoryFittingLevel, kEffortO2);
  return bytes_field(kBuildOptions, build) + number_field(kPortable, 1) + encode_flags(xla_flags);
}

std::string encode_replicas(const std::vector<int64_t>& devices) {
  constexpr uint64_t kReplicaCount = 1;
  constexpr uint64_t kComputationCount = 2;
  constexpr uint64_t kComputationDevices = 3;

  std::string ids;
  for (const int64_t device : devices) ids += varint(device);
  const std::string assignment = number_field(kReplicaCount, std::ssize(devices)) +
                                 number_field(kComputationCount, 1) +
                                 bytes_field(kComputationDevices, bytes_field(1, ids));
  const std::string build =
      number_field(kReplicas, std::ssize(devices)) + bytes_field(kDeviceAssignment, assignment);
  return bytes_field(kBuildOptions, build) + number_field(kPortable, 0);
}

std::string encode_flags(const Options& xla_flags) {
  constexpr uint64_t kOverrides = 7;
  std::string bytes;
  for (const auto& [name, option] : xla_flags) {
    bytes += bytes_field(kOverrides,
                         bytes_field(1, name) + bytes_field(2, option_override(name, option)));
  }
  return bytes;
}

}  // namespace torus::pjrt
