#include "pjrt/executable.h"

#include <array>

namespace torus::pjrt {
namespace {

std::string serialized_form(const Owned<PJRT_Executable>& executable) {
  const auto saved =
      TORUS_PJRT(executable.plugin(), Executable_Serialize, .executable = executable.get());
  std::string bytes(saved.serialized_bytes, saved.serialized_bytes_size);
  saved.serialized_executable_deleter(saved.serialized_executable);
  return bytes;
}

}  // namespace

template <>
void Owned<PJRT_Executable>::destroy(const Plugin& plugin, PJRT_Executable* object) {
  TORUS_PJRT(plugin, Executable_Destroy, .executable = object);
}

template <>
void Owned<PJRT_LoadedExecutable>::destroy(const Plugin& plugin, PJRT_LoadedExecutable* object) {
  TORUS_PJRT(plugin, LoadedExecutable_Destroy, .executable = object);
}

PJRT_Program program_from(const std::string& text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(text.data()),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

Execution Executable::execute(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                              size_t output_count, int32_t launch_id,
                              std::span<const int64_t> spared) const {
  // A plugin newer than our header may insist on its own, longer struct. Zero means "unset" in
  // every field that has been appended, so we bring room for them.
  struct {
    PJRT_ExecuteOptions known{};
    std::array<uint64_t, 32> appended{};
  } options;
  options.known.struct_size = sizeof options;
  options.known.launch_id = launch_id;
  options.known.non_donatable_input_indices = spared.data();
  options.known.num_non_donatable_input_indices = spared.size();

  std::vector<PJRT_Buffer*> outputs(output_count);
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  TORUS_PJRT(plugin(), LoadedExecutable_Execute, .executable = get(), .options = &options.known,
             .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
             .output_lists = &output_list, .device_complete_events = &done,
             .execute_device = device);

  Execution execution{.done = {plugin(), done}};
  execution.outputs.reserve(output_count);
  for (PJRT_Buffer* output : outputs) execution.outputs.emplace_back(plugin(), output);
  return execution;
}

Owned<PJRT_Executable> Executable::unloaded() const {
  return {
      plugin(),
      TORUS_PJRT(plugin(), LoadedExecutable_GetExecutable, .loaded_executable = get()).executable};
}

std::string Executable::serialize() const { return serialized_form(unloaded()); }

Compiled Compiled::of(const Owned<PJRT_Executable>& executable, bool serialize) {
  const Plugin& plugin = executable.plugin();
  // The first call tells the size.
  PJRT_Program optimized{.struct_size = PJRT_Program_STRUCT_SIZE};
  TORUS_PJRT(plugin, Executable_OptimizedProgram, .executable = executable.get(),
             .program = &optimized);
  std::string bytes(optimized.code_size, '\0');
  optimized.code = bytes.data();
  TORUS_PJRT(plugin, Executable_OptimizedProgram, .executable = executable.get(),
             .program = &optimized);

  const auto memory =
      TORUS_PJRT(plugin, Executable_GetCompiledMemoryStats, .executable = executable.get());
  return {std::move(bytes), memory.temp_size_in_bytes,
          memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
          serialize ? serialized_form(executable) : ""};
}

}  // namespace torus::pjrt
