#include "engine/runtime.h"

#include "engine/audit.h"
#include "engine/fork.h"

namespace torus::engine {

Runtime::Runtime(Settings settings)
    : client_(pjrt::Plugin::load(settings.plugin_path), settings.client_options),
      compiler_(client_, std::move(settings.compiler), stats_),
      xprof_directory_(std::move(settings.xprof_directory)) {
  watch_for_forks();
  const std::vector<PJRT_Device*> found = client_.devices();
  require(std::ssize(found) >= settings.device_count, "the plugin has ", found.size(),
          " devices, and ", settings.device_count, " are needed");
  for (int i = 0; i < settings.device_count; ++i) {
    devices_.push_back(std::make_unique<Device>(client_, found[i], compiler_, stats_));
  }
}

bool Runtime::stop() {
  constexpr std::chrono::milliseconds kPatience{200};
  for (const auto& device : devices_) device->stop({});
  bool idle = compiler_.stop(kPatience);
  if (Audit* audit = compiler_.audit()) idle = audit->stop(kPatience) && idle;
  for (const auto& device : devices_) idle = idle && device->stop(kPatience);
  return idle;
}

}  // namespace torus::engine
