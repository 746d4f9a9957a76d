#include "program.h"

#include <regex>
#include <sstream>

#include "base/tiles.h"
#include "events.h"
#include "pjrt/compile_options.h"

namespace stand_in {
namespace {

using torus::str;

Type parse_type(const std::string& sizes, const std::string& element) {
  Type type{torus::DType::kBool, {}};
  while (name_of(type.dtype) != element) {
    type.dtype = static_cast<torus::DType>(static_cast<int>(type.dtype) + 1);
  }
  std::istringstream numbers(sizes);
  for (std::string size; std::getline(numbers, size, 'x');) type.dims.push_back(std::stol(size));
  return type;
}

void refuse_what_a_tpu_does(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const auto has = [&](const char* words) { return line.find(words) != std::string::npos; };
    const bool reads_doubles = has("bitcast_convert") && has("f64>) ->");
    if (reads_doubles || (has("dot_general") && has("i64>)")) ||
        (has("stablehlo.multiply") && has("complex<f64>"))) {
      throw Status(PJRT_Error_Code_UNIMPLEMENTED,
                   "While rewriting computation to not contain X64 element types: " + line);
    }
    if (has("window_dimensions") && has("xi64>, tensor<i64>)")) {
      throw Status(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                   "Ran out of memory in memory space vmem while allocating for " + line);
    }
  }
}

/// The faults that a test can ask for: a compiler that aborts, and one that takes cosines for sines
/// in programs of so many ops.
std::string with_faults(std::string text) {
  const char* fatal = std::getenv("STAND_IN_ABORTS_ON");
  if (fatal != nullptr && text.find(fatal) != std::string::npos) std::abort();
  int64_t calls = 0;
  for (size_t at = 0; (at = text.find("func.call", at + 1)) != std::string::npos;) ++calls;
  if (calls < setting("STAND_IN_CALLS_TO_MISCOMPILE", INT64_MAX)) return text;
  return std::regex_replace(text, std::regex("stablehlo.cosine"), "stablehlo.sine");
}

}  // namespace

const torus::pjrt::Client& host() {
  static const auto& client =
      *new torus::pjrt::Client(torus::pjrt::Plugin::load(TORUS_CPU_PLUGIN), {});
  return client;
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stol(value) : otherwise;
}

int64_t memory_limit() { return setting("STAND_IN_MEMORY_BYTES", int64_t{8} << 30); }

Program::Program(std::string main_signature, torus::pjrt::Executable on_host)
    : signature(std::move(main_signature)), executable(std::move(on_host)) {
  static const std::regex kTensor(
      R"(tensor<((?:\d+x)*)(\w+(?:<\w+>)?)>(?: \{tf.aliasing_output = (\d+))?)");
  const auto arrow = static_cast<int64_t>(signature.find("->"));
  for (std::sregex_iterator found(signature.begin(), signature.end(), kTensor), end; found != end;
       ++found) {
    const std::smatch& parts = *found;
    (parts.position() < arrow ? parameters : outputs).push_back(parse_type(parts[1], parts[2]));
    if (parts.position() < arrow) donated_to.push_back(parts[3].matched ? std::stol(parts[3]) : -1);
  }
  const torus::pjrt::Plugin& plugin = host().plugin();
  const auto unloaded = executable.unloaded();
  temporary_bytes =
      TORUS_PJRT(plugin, Executable_GetCompiledMemoryStats, .executable = unloaded.get())
          .temp_size_in_bytes;
  const auto placed =
      TORUS_PJRT(plugin, LoadedExecutable_AddressableDevices, .executable = executable.get());
  for (PJRT_Device* device :
       std::span(placed.addressable_devices, placed.num_addressable_devices)) {
    devices.push_back(host().id_of(device));
  }
}

ProgramRef Program::compile(const std::string& text, const std::string& options) {
  refuse_what_a_tpu_does(text);
  // What Torus would ask of the CPU plugin, and does not ask of a TPU.
  const std::string flags = torus::pjrt::encode_flags(
      {{"xla_cpu_enable_fast_min_max", false},
       {"xla_cpu_use_xnnpack", false},
       {"xla_cpu_experimental_ynn_fusion_type", std::string()},
       {"xla_disable_hlo_passes", std::string("cse_barrier_expander,small-while-loop-hoisting")}});
  torus::pjrt::Executable executable = host().compile(with_faults(text), options + flags);
  const size_t start = text.find("@main(");
  auto program = std::make_shared<const Program>(
      text.substr(start, text.find('{', text.find("->", start)) - start), std::move(executable));

  constexpr size_t kMostParameters = 2000;
  if (program->parameters.size() > kMostParameters) {
    throw Status(PJRT_Error_Code_INVALID_ARGUMENT,
                 str("Computation requires more parameters (", program->parameters.size(),
                     ") than supported."));
  }
  int64_t bytes = program->temporary_bytes;
  for (const Type& type : program->outputs) bytes += row_major_tiled_bytes(type);
  for (size_t i = 0; i < program->parameters.size(); ++i) {
    if (program->donated_to[i] < 0) bytes += row_major_tiled_bytes(program->parameters[i]);
  }
  if (bytes > memory_limit()) {
    throw Status(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                 str("CompileTimeHbmOom: Ran out of memory in memory space hbm. Used ", bytes,
                     " of ", memory_limit(), " bytes."));
  }
  return program;
}

ProgramRef Program::deserialize(std::string_view bytes) {
  const size_t end = bytes.find('\0');
  return std::make_shared<const Program>(std::string(bytes.substr(0, end)),
                                         host().deserialize(bytes.substr(end + 1)));
}

std::string Program::serialize() const { return signature + '\0' + executable.serialize(); }

}  // namespace stand_in
