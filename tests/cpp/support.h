#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>

#include "engine/runtime.h"
#include "ir/builder.h"

namespace torus::testing {

/// An empty folder that is deleted with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// XLA's CPU plugin, with no cache on disk.
engine::Settings cpu_settings();

/// The fragment that `body` builds from parameters of these types.
std::shared_ptr<ir::Fragment> fragment_of(const std::string& name, const std::vector<Type>& types,
                                          const ir::Body& body);

/// An op with fresh outputs, which are also appended to `outputs`.
engine::Op op_of(ir::FragmentRef fragment, std::vector<engine::Hold> inputs,
                 std::vector<engine::Hold>& outputs);

/// A test with a device of its own, on which arrays are float32.
class DeviceTest : public ::testing::Test {
 protected:
  engine::Device& device() { return runtime_.device(0); }
  engine::Stats& stats() { return runtime_.stats(); }

  engine::Hold upload(const Dims& dims, const std::vector<float>& elements);
  std::vector<float> read(const engine::Hold& value);
  /// Records one op in fused mode, and returns its first result.
  engine::Hold record(ir::FragmentRef fragment, std::vector<engine::Hold> inputs,
                      engine::Site site = {});
  /// Builds, runs and reads.
  std::vector<float> evaluate(const std::vector<engine::Hold>& inputs, const ir::Body& body);

 private:
  engine::Runtime runtime_{cpu_settings()};
};

}  // namespace torus::testing
