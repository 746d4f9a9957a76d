#include "support.h"

#include <cstdlib>

namespace torus::testing {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "torus-test-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make a folder");
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

engine::Settings cpu_settings() { return {.plugin_path = TORUS_CPU_PLUGIN}; }

std::shared_ptr<ir::Fragment> fragment_of(const std::string& name, const std::vector<Type>& types,
                                          const ir::Body& body) {
  ir::Builder builder;
  ir::Values parameters;
  parameters.reserve(types.size());
  for (const Type& type : types) parameters.push_back(builder.parameter(type, 0));
  return std::make_shared<ir::Fragment>(name, builder.finish(body(parameters)));
}

engine::Op op_of(ir::FragmentRef fragment, std::vector<engine::Hold> inputs,
                 std::vector<engine::Hold>& outputs) {
  engine::Op op{.fragment = std::move(fragment)};
  for (engine::Hold& input : inputs) op.inputs.push_back(std::move(input));
  for (const TypeRef& type : op.fragment->results) {
    outputs.emplace_back(op.outputs.push_back(std::make_shared<engine::Value>(type)));
  }
  return op;
}

engine::Hold DeviceTest::upload(const Dims& dims, const std::vector<float>& elements) {
  return device().upload(std::make_shared<const Type>(Type{DType::kF32, dims}), elements.data());
}

std::vector<float> DeviceTest::read(const engine::Hold& value) {
  std::vector<float> elements(value->type()->elements());
  device().read(value, std::as_writable_bytes(std::span(elements)));
  return elements;
}

engine::Hold DeviceTest::record(ir::FragmentRef fragment, std::vector<engine::Hold> inputs,
                                engine::Site site) {
  std::vector<engine::Hold> outputs;
  engine::Op op = op_of(std::move(fragment), std::move(inputs), outputs);
  op.site = site;
  device().record(std::move(op), engine::Mode::kFused, 0);
  return outputs[0];
}

std::vector<float> DeviceTest::evaluate(const std::vector<engine::Hold>& inputs,
                                        const ir::Body& body) {
  std::vector<Type> types;
  types.reserve(inputs.size());
  for (const engine::Hold& input : inputs) types.push_back(*input->type());
  return read(record(fragment_of("test", types, body), inputs));
}

}  // namespace torus::testing
