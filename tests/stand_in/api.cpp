// A PJRT plugin that behaves as a TPU's runtime is documented to, for tests. It is not libtpu, and
// has only the calls that Torus makes.

#include <algorithm>

#include "base/tiles.h"
#include "chip.h"

// NOLINTBEGIN(readability-identifier-naming): the C API's names.
struct PJRT_Error {
  stand_in::Status status;
};
struct PJRT_Event {
  stand_in::PromiseRef promise;
};
struct PJRT_Buffer {
  stand_in::ArrayRef array;
};
struct PJRT_Executable {
  stand_in::ProgramRef program;
};
struct PJRT_LoadedExecutable {
  stand_in::ProgramRef program;
};
struct PJRT_SerializedExecutable {
  std::string bytes;
};
struct PJRT_DeviceDescription {};
// NOLINTEND(readability-identifier-naming)

namespace stand_in {
namespace {

constexpr std::string_view kPlatform = "tpu";
constexpr std::string_view kKind = "Stand-in for a TPU v5p";

PJRT_Error* error_of(const Outcome& outcome) {
  return outcome ? new PJRT_Error{*outcome} : nullptr;
}

/// Fills `slot` with a function that calls `Body`, and returns what that throws.
template <class Args, class Body>
void serve(PJRT_Error* (*&slot)(Args*), Body /*body*/) {
  slot = [](Args* args) -> PJRT_Error* {
    try {
      Body()(*args);
      return nullptr;
    } catch (const Status& status) {
      return error_of(status);
    } catch (const std::exception& error) {
      return error_of(Status(PJRT_Error_Code_INTERNAL, error.what()));
    }
  };
}

void lend(std::string_view text, const char*& data, size_t& size) {
  data = text.data();
  size = text.size();
}

/// Valid until this thread's next call.
void lend(torus::pjrt::Options options, const PJRT_NamedValue*& data, size_t& size) {
  thread_local torus::pjrt::Options kept;
  thread_local std::vector<PJRT_NamedValue> values;
  values = torus::pjrt::named_values(kept = std::move(options));
  data = values.data();
  size = values.size();
}

template <class Args>
ProgramRef compiled(const Args& a) {
  return Program::compile({a.program->code, a.program->code_size},
                          {a.compile_options, a.compile_options_size});
}

void serve_errors_and_events(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* a) { delete a->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* a) {
    lend(a->error->status.what(), a->message, a->message_size);
  };
  serve(api.PJRT_Error_GetCode, [](auto& a) { a.code = a.error->status.code; });
  serve(api.PJRT_Event_Destroy, [](auto& a) { delete a.event; });
  api.PJRT_Event_Await = [](PJRT_Event_Await_Args* a) {
    return error_of(a->event->promise->wait());
  };
  serve(api.PJRT_Event_OnReady, [](auto& a) {
    // The callback may destroy the event.
    const PromiseRef promise = a.event->promise;
    promise->then([callback = a.callback, context = a.user_arg](const Outcome& outcome) {
      callback(error_of(outcome), context);
    });
  });
}

void serve_devices(PJRT_Api& api) {
  static PJRT_DeviceDescription description;
  static PJRT_DeviceDescription* const kDescription = &description;
  static auto* const kDevice = reinterpret_cast<PJRT_Device*>(&description);

  serve(api.PJRT_Plugin_Initialize, [](auto& /*a*/) { host(); });
  serve(api.PJRT_Plugin_Attributes,
        [](auto& a) { lend(host().plugin().attributes(), a.attributes, a.num_attributes); });
  serve(api.PJRT_Client_Create,
        [](auto& a) { a.client = reinterpret_cast<PJRT_Client*>(&Chip::open()); });
  serve(api.PJRT_Client_Destroy, [](auto& /*a*/) {});
  serve(api.PJRT_Client_PlatformName,
        [](auto& a) { lend(kPlatform, a.platform_name, a.platform_name_size); });
  serve(api.PJRT_Client_AddressableDevices, [](auto& a) {
    a.addressable_devices = &kDevice;
    a.num_addressable_devices = 1;
  });
  serve(api.PJRT_Device_GetDescription, [](auto& a) { a.device_description = kDescription; });
  serve(api.PJRT_Device_MemoryStats, [](auto& a) {
    a.bytes_limit = memory_limit();
    a.bytes_limit_is_set = true;
  });
  serve(api.PJRT_DeviceDescription_Id, [](auto& a) { a.id = static_cast<int>(Chip::open().id()); });
  serve(api.PJRT_DeviceDescription_Kind,
        [](auto& a) { lend(kKind, a.device_kind, a.device_kind_size); });
  serve(api.PJRT_DeviceDescription_Attributes,
        [](auto& a) { lend(Chip::open().attributes(), a.attributes, a.num_attributes); });

  serve(api.PJRT_TopologyDescription_Create,
        [](auto& a) { a.topology = reinterpret_cast<PJRT_TopologyDescription*>(kDescription); });
  serve(api.PJRT_TopologyDescription_Destroy, [](auto& /*a*/) {});
  serve(api.PJRT_TopologyDescription_PlatformName,
        [](auto& a) { lend(kPlatform, a.platform_name, a.platform_name_size); });
  serve(api.PJRT_TopologyDescription_GetDeviceDescriptions, [](auto& a) {
    a.descriptions = &kDescription;
    a.num_descriptions = 1;
  });
}

void serve_buffers(PJRT_Api& api) {
  serve(api.PJRT_Client_BufferFromHostBuffer, [](auto& a) {
    const Type type{torus::pjrt::dtype_of(a.type), {a.dims, a.dims + a.num_dims}};
    a.buffer = new PJRT_Buffer{Chip::open().upload(type, a.data)};
    a.done_with_host_buffer = new PJRT_Event{a.buffer->array->ready};
  });
  serve(api.PJRT_Buffer_Destroy, [](auto& a) { delete a.buffer; });
  serve(api.PJRT_Buffer_IsOnCpu, [](auto& a) { a.is_on_cpu = false; });
  serve(api.PJRT_Buffer_OnDeviceSizeInBytes,
        [](auto& a) { a.on_device_size_in_bytes = row_major_tiled_bytes(a.buffer->array->type); });
  serve(api.PJRT_Buffer_ToHostBuffer, [](auto& a) {
    const std::span destination(static_cast<std::byte*>(a.dst), a.dst_size);
    a.event =
        new PJRT_Event{Chip::open().read(a.src->array, a.host_layout != nullptr, destination)};
  });
}

void serve_programs(PJRT_Api& api) {
  serve(api.PJRT_Compile, [](auto& a) { a.executable = new PJRT_Executable{compiled(a)}; });
  serve(api.PJRT_Client_Compile,
        [](auto& a) { a.executable = new PJRT_LoadedExecutable{compiled(a)}; });
  serve(api.PJRT_Executable_DeserializeAndLoad, [](auto& a) {
    a.loaded_executable = new PJRT_LoadedExecutable{
        Program::deserialize({a.serialized_executable, a.serialized_executable_size})};
  });
  serve(api.PJRT_Executable_Serialize, [](auto& a) {
    a.serialized_executable = new PJRT_SerializedExecutable{a.executable->program->serialize()};
    a.serialized_executable_deleter = [](PJRT_SerializedExecutable* bytes) { delete bytes; };
    lend(a.serialized_executable->bytes, a.serialized_bytes, a.serialized_bytes_size);
  });
  serve(api.PJRT_Executable_OptimizedProgram, [](auto& a) { a.program->code_size = 0; });
  serve(api.PJRT_Executable_GetCompiledMemoryStats,
        [](auto& a) { a.temp_size_in_bytes = a.executable->program->temporary_bytes; });
  serve(api.PJRT_Executable_Destroy, [](auto& a) { delete a.executable; });
  serve(api.PJRT_LoadedExecutable_Destroy, [](auto& a) { delete a.executable; });
  serve(api.PJRT_LoadedExecutable_GetExecutable,
        [](auto& a) { a.executable = new PJRT_Executable{a.loaded_executable->program}; });
  serve(api.PJRT_LoadedExecutable_Execute, [](auto& a) {
    std::vector<ArrayRef> arguments;
    for (const PJRT_Buffer* each : std::span(a.argument_lists[0], a.num_args)) {
      arguments.push_back(each->array);
    }
    const std::vector<ArrayRef> outputs = Chip::open().execute(
        a.executable->program, arguments,
        {a.options->non_donatable_input_indices, a.options->num_non_donatable_input_indices},
        a.options->launch_id);
    std::ranges::transform(outputs, a.output_lists[0],
                           [](const ArrayRef& output) { return new PJRT_Buffer{output}; });
    a.device_complete_events[0] = new PJRT_Event{outputs.at(0)->ready};
  });
}

}  // namespace
}  // namespace stand_in

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api kApi = [] {
    PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
                 .pjrt_api_version = {.struct_size = PJRT_Api_Version_STRUCT_SIZE,
                                      .major_version = PJRT_API_MAJOR,
                                      .minor_version = PJRT_API_MINOR}};
    stand_in::serve_errors_and_events(api);
    stand_in::serve_devices(api);
    stand_in::serve_buffers(api);
    stand_in::serve_programs(api);
    return api;
  }();
  return &kApi;
}
