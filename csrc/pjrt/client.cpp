#include "pjrt/client.h"

#include <algorithm>
#include <array>

namespace torus::pjrt {
namespace {

// In the order of DType.
constexpr std::array kBufferTypes{
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,       PJRT_Buffer_Type_S16,    PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,       PJRT_Buffer_Type_U16,    PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F8E4M3FN, PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F16,
    PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,      PJRT_Buffer_Type_F64,    PJRT_Buffer_Type_C64,
    PJRT_Buffer_Type_C128};

PJRT_Client* create_client(const Plugin& plugin, const Options& options) {
  const auto values = named_values(options);
  return TORUS_PJRT(plugin, Client_Create, .create_options = values.data(),
                    .num_options = values.size())
      .client;
}

PJRT_DeviceDescription* description_of(const Plugin& plugin, PJRT_Device* device) {
  return TORUS_PJRT(plugin, Device_GetDescription, .device = device).device_description;
}

}  // namespace

template <>
void Owned<PJRT_Client>::destroy(const Plugin& plugin, PJRT_Client* object) {
  TORUS_PJRT(plugin, Client_Destroy, .client = object);
}

DType dtype_of(PJRT_Buffer_Type type) {
  return static_cast<DType>(std::ranges::find(kBufferTypes, type) - kBufferTypes.begin());
}

Client::Client(const Plugin& plugin, const Options& options)
    : Owned(plugin, create_client(plugin, options)), is_on_host_(platform_name() == "cpu") {}

std::string Client::platform_name() const {
  const auto name = TORUS_PJRT(plugin(), Client_PlatformName, .client = get());
  return {name.platform_name, name.platform_name_size};
}

std::vector<PJRT_Device*> Client::devices() const {
  const auto list = TORUS_PJRT(plugin(), Client_AddressableDevices, .client = get());
  return {list.addressable_devices, list.addressable_devices + list.num_addressable_devices};
}

std::string Client::kind_of(PJRT_Device* device) const {
  const auto kind = TORUS_PJRT(plugin(), DeviceDescription_Kind,
                               .device_description = description_of(plugin(), device));
  return {kind.device_kind, kind.device_kind_size};
}

int64_t Client::id_of(PJRT_Device* device) const {
  return TORUS_PJRT(plugin(), DeviceDescription_Id,
                    .device_description = description_of(plugin(), device))
      .id;
}

Options Client::attributes_of(PJRT_Device* device) const {
  const auto listed = TORUS_PJRT(plugin(), DeviceDescription_Attributes,
                                 .device_description = description_of(plugin(), device));
  return options_from({listed.attributes, listed.num_attributes});
}

std::optional<int64_t> Client::memory_of(PJRT_Device* device) const {
  try {
    const auto stats = TORUS_PJRT(plugin(), Device_MemoryStats, .device = device);
    return stats.bytes_limit_is_set ? std::optional(stats.bytes_limit) : std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotImplemented) throw;
    return std::nullopt;
  }
}

Executable Client::compile(const std::string& stablehlo, const std::string& options) const {
  const PJRT_Program program = program_from(stablehlo);
  const auto compiled =
      TORUS_PJRT(plugin(), Client_Compile, .client = get(), .program = &program,
                 .compile_options = options.data(), .compile_options_size = options.size());
  return {plugin(), compiled.executable};
}

Executable Client::deserialize(std::string_view bytes) const {
  const auto loaded =
      TORUS_PJRT(plugin(), Executable_DeserializeAndLoad, .client = get(),
                 .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size());
  return {plugin(), loaded.loaded_executable};
}

Buffer Client::upload(PJRT_Device* device, const Type& type, const void* data) const {
  const auto copy = TORUS_PJRT(
      plugin(), Client_BufferFromHostBuffer, .client = get(), .data = data,
      .type = kBufferTypes[static_cast<size_t>(type.dtype)], .dims = type.dims.data(),
      .num_dims = type.dims.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, .device = device);
  const Event already_done(plugin(), copy.done_with_host_buffer);
  return {plugin(), copy.buffer};
}

}  // namespace torus::pjrt
