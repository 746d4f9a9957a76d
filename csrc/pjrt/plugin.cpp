#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <mutex>

namespace torus::pjrt {
namespace {

std::optional<Option> option_from(const PJRT_NamedValue& value) {
  switch (value.type) {
    case PJRT_NamedValue_kString:
      return std::string(value.string_value, value.value_size);
    case PJRT_NamedValue_kInt64:
      return value.int64_value;
    case PJRT_NamedValue_kInt64List:
      return std::vector<int64_t>(value.int64_array_value,
                                  value.int64_array_value + value.value_size);
    case PJRT_NamedValue_kBool:
      return value.bool_value;
    default:
      return std::nullopt;
  }
}

}  // namespace

std::vector<PJRT_NamedValue> named_values(const Options& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, option] : options) {
    PJRT_NamedValue value{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                          .name = name.data(),
                          .name_size = name.size(),
                          .value_size = 1};
    if (const auto* flag = std::get_if<bool>(&option)) {
      value.type = PJRT_NamedValue_kBool;
      value.bool_value = *flag;
    } else if (const auto* number = std::get_if<int64_t>(&option)) {
      value.type = PJRT_NamedValue_kInt64;
      value.int64_value = *number;
    } else if (const auto* text = std::get_if<std::string>(&option)) {
      value.type = PJRT_NamedValue_kString;
      value.string_value = text->data();
      value.value_size = text->size();
    } else {
      const auto& list = std::get<std::vector<int64_t>>(option);
      value.type = PJRT_NamedValue_kInt64List;
      value.int64_array_value = list.data();
      value.value_size = list.size();
    }
    values.push_back(value);
  }
  return values;
}

Options options_from(std::span<const PJRT_NamedValue> values) {
  Options options;
  for (const PJRT_NamedValue& value : values) {
    if (auto option = option_from(value)) {
      options.emplace(std::string(value.name, value.name_size), std::move(*option));
    }
  }
  return options;
}

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<void*, Plugin>();
  const std::lock_guard lock(mutex);

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the PJRT plugin: ", dlerror());
  if (const auto found = loaded.find(library); found != loaded.end()) return found->second;

  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  require(get_api != nullptr, path, " is not a PJRT plugin: it has no GetPjrtApi");
  const PJRT_Api* api = get_api();
  require(api != nullptr, path, " returned no PJRT API");
  require(api->pjrt_api_version.major_version == PJRT_API_MAJOR, path, " speaks PJRT ",
          api->pjrt_api_version.major_version, ".x, and Torus speaks ", PJRT_API_MAJOR, ".x");

  const Plugin plugin(api);
  TORUS_PJRT(plugin, Plugin_Initialize);
  return loaded.emplace(library, plugin).first->second;
}

Options Plugin::attributes() const {
  const PJRT_Api_Version& version = api_->pjrt_api_version;
  const auto listed = TORUS_PJRT(*this, Plugin_Attributes);
  Options options = options_from({listed.attributes, listed.num_attributes});
  options["pjrt_version"] = std::vector<int64_t>{version.major_version, version.minor_version};
  return options;
}

const PJRT_Extension_Base* Plugin::extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* found = api_->extension_start;
  while (found != nullptr && found->type != type) found = found->next;
  return found;
}

Error Plugin::take(PJRT_Error* error) const {
  PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Message(&text);
  const std::string message(text.message, text.message_size);

  PJRT_Error_GetCode_Args code{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_GetCode(&code);

  PJRT_Error_Destroy_Args destroy{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE,
                                  .error = error};
  api_->PJRT_Error_Destroy(&destroy);

  for (const char* sign : {"memory space vmem", "memory space smem", "ScopedVmemOom"}) {
    if (message.find(sign) == std::string::npos) continue;
    return {ErrorKind::kRuntime,
            "One operation needs more of the chip's small on-core memory than there is. Freeing "
            "tensors will not help; smaller blocks in a kernel, or other sizes, may. " +
                message};
  }
  // The CPU plugin files an allocation that fails during a run under INTERNAL.
  if (code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
      message.find("Out of memory") != std::string::npos) {
    return {ErrorKind::kOutOfMemory, message};
  }
  const bool missing = code.code == PJRT_Error_Code_UNIMPLEMENTED;
  return {missing ? ErrorKind::kNotImplemented : ErrorKind::kRuntime, message};
}

}  // namespace torus::pjrt
