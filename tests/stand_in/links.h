#pragma once

#include <filesystem>
#include <map>

#include "program.h"

namespace stand_in {

/// Joins the chips of several processes. The CPU plugin has collectives only within one, so each
/// process sends its arguments to the others, in files, and runs every replica itself.
class Links {
 public:
  Links(std::filesystem::path folder, int64_t own) : folder_(std::move(folder)), own_(own) {}

  /// Blocks until the others have launched their next program on the same devices, as a chip does.
  /// Throws if that is another one.
  std::vector<torus::pjrt::Buffer> run(const Program& program, int32_t launch_id,
                                       const std::vector<const torus::pjrt::Buffer*>& arguments);

 private:
  std::filesystem::path folder_;
  int64_t own_;
  std::map<std::vector<int64_t>, int64_t> rounds_;
};

/// On the host's device of this number. No argument is changed.
std::vector<torus::pjrt::Buffer> run_on_host(
    const Program& program, int64_t device, int32_t launch_id,
    const std::vector<const torus::pjrt::Buffer*>& arguments);

}  // namespace stand_in
