#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/type.h"
#include "pjrt/executable.h"

namespace torus::pjrt {

template <>
void Owned<PJRT_Client>::destroy(const Plugin& plugin, PJRT_Client* object);

DType dtype_of(PJRT_Buffer_Type type);

/// A plugin's open devices. Creating one on a TPU takes the chip.
class Client : public Owned<PJRT_Client> {
 public:
  Client(const Plugin& plugin, const Options& options);

  std::string platform_name() const;
  /// Whether its devices' memory is the host's.
  bool is_on_host() const { return is_on_host_; }
  std::vector<PJRT_Device*> devices() const;
  std::string kind_of(PJRT_Device* device) const;
  int64_t id_of(PJRT_Device* device) const;
  /// On a TPU these include `coords`, `core_on_chip` and `slice_index`.
  Options attributes_of(PJRT_Device* device) const;
  /// Empty where the plugin keeps no such figure.
  std::optional<int64_t> memory_of(PJRT_Device* device) const;

  Executable compile(const std::string& stablehlo, const std::string& options) const;
  Executable deserialize(std::string_view bytes) const;

  /// Copies row-major `data`, which is the caller's again on return.
  Buffer upload(PJRT_Device* device, const Type& type, const void* data) const;

 private:
  bool is_on_host_;
};

}  // namespace torus::pjrt
