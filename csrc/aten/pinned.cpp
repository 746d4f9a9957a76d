#include "aten/pinned.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

#include "aten/backend.h"

namespace torus::aten {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator();
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    if (block != nullptr) sizes_[static_cast<const char*>(block)] = bytes;
    return {block, block, &release, c10::DeviceType::CPU};
  }

  bool owns(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const std::lock_guard lock(mutex_);
    auto block = sizes_.upper_bound(byte);
    if (block == sizes_.begin()) return false;
    --block;
    return byte < block->first + block->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // No transfer outlives its call, and no block is kept for reuse.
  bool record_event(void* address, void* /*context*/, c10::Stream /*stream*/) override {
    return owns(address);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* block) {
    {
      const std::lock_guard lock(instance().mutex_);
      instance().sizes_.erase(static_cast<const char*>(block));
    }
    c10::free_cpu(block);
  }

  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

const bool kHasPinned = (at::setHostAllocator(kDeviceType, &PinnedAllocator::instance()), true);

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* address) {
  // Where there is a GPU, PyTorch's factories pin with CUDA's allocator, and still ask us.
  return PinnedAllocator::instance().owns(address) ||
         at::globalContext().isPinnedPtr(address, c10::DeviceType::CUDA);
}

}  // namespace torus::aten
