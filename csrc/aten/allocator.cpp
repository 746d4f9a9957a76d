#include "aten/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <array>

#include "aten/backend.h"
#include "aten/errors.h"
#include "aten/tape.h"

namespace torus::aten {
namespace {

using c10::CachingAllocator::Stat;

/// A live storage, in its device's list.
struct Block final : Contents {
  using Contents::Contents;
  void* address = nullptr;
  Block* newer = nullptr;
  Block* older = nullptr;
};

/// What the storages of one device add up to, whether or not they have been computed yet.
struct Usage {
  SpinLock mutex;
  Stat count;
  Stat bytes;
  int64_t refusals = 0;
  Block* newest = nullptr;
};

Usage& usage(c10::DeviceIndex device) {
  static auto& all = *new std::array<Usage, kMaxDevices>();
  return all[static_cast<uint8_t>(device)];
}

// Libraries compare address ranges to find shared tensors, so each storage gets a range of its
// own. They lie where no process has memory.
void* next_address(int64_t bytes) {
  constexpr uint64_t kAlignment = 512;
  constexpr uint64_t kFirst = uint64_t{1} << 62;
  static std::atomic<uint64_t> used = 0;
  if (bytes == 0) return nullptr;
  const uint64_t start = used.fetch_add((bytes + kAlignment) / kAlignment * kAlignment);
  return reinterpret_cast<void*>(kFirst + start % kFirst);  // NOLINT(performance-no-int-to-ptr)
}

void free_contents(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  Usage& used = usage(block->device());
  const std::lock_guard lock(used.mutex);
  used.count.decrease(1);
  used.bytes.decrease(block->bytes());
  (block->newer != nullptr ? block->newer->older : used.newest) = block->older;
  if (block->older != nullptr) block->older->newer = block->newer;
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return aten::allocate(current_device(), static_cast<int64_t>(bytes));
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "TPU memory cannot be copied through its address.");
  }

  bool initialized() override { return open_runtime_or_null() != nullptr; }
  // We keep no pool, and all streams share one order.
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*pointer*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    device = resolve_device(device);
    const int64_t in_buffers = runtime().device(device).memory().in_use();
    Usage& used = usage(device);
    const std::lock_guard lock(used.mutex);
    Stat reserved = used.bytes;
    reserved.current = std::max(reserved.current, in_buffers);
    reserved.peak = std::max(reserved.peak, reserved.current);

    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocation[kAll] = stats.active[kAll] = stats.segment[kAll] = used.count;
    stats.allocated_bytes[kAll] = stats.active_bytes[kAll] = stats.requested_bytes[kAll] =
        used.bytes;
    stats.reserved_bytes[kAll] = reserved;
    stats.num_ooms = used.refusals;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Usage& used = usage(resolve_device(device));
    const std::lock_guard lock(used.mutex);
    used.count.reset_accumulated();
    used.bytes.reset_accumulated();
    used.refusals = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Usage& used = usage(resolve_device(device));
    const std::lock_guard lock(used.mutex);
    used.count.reset_peak();
    used.bytes.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t total = runtime().device(resolve_device(device)).memory().total();
    const int64_t reserved = getDeviceStats(device).reserved_bytes[0].current;
    return {std::max<int64_t>(total - reserved, 0), total};
  }
};

const bool kRegistered = (c10::SetAllocator(kDeviceType, allocator()), true);

Block& block_behind(const c10::DataPtr& pointer) {
  if (pointer.get_deleter() == &free_contents) return *static_cast<Block*>(pointer.get_context());

  // Pickling wraps a storage's address in a new tensor. That is rare enough for a search.
  Usage& used = usage(resolve_device(pointer.device().index()));
  const std::lock_guard lock(used.mutex);
  Block* block = used.newest;
  while (block != nullptr && block->address != pointer.get()) block = block->older;
  TORCH_CHECK(block != nullptr,
              "This TPU storage was made from an address that begins no storage.");
  return *block;
}

}  // namespace

Contents& Contents::of(const c10::DataPtr& pointer) {
  Contents& contents = block_behind(pointer);
  Tape::Recorder::note_use(contents);
  return contents;
}

c10::DataPtr allocate(c10::DeviceIndex device, int64_t bytes) {
  const engine::Memory& memory = runtime().device(device).memory();
  Usage& used = usage(device);
  std::unique_lock lock(used.mutex);
  // Outside debug mode many storages never take memory, so only a hopeless one is refused here.
  const int64_t taken = switches().mode == engine::Mode::kDebug ? used.bytes.current : 0;
  if (bytes < 0 || bytes > memory.limit() - taken) {
    ++used.refusals;
    const Error shortage = memory.shortage(bytes, used.bytes.current);
    lock.unlock();
    raise(shortage);
  }
  used.count.increase(1);
  used.bytes.increase(bytes);
  auto* block = new Block(device, bytes);
  block->address = next_address(bytes);
  block->older = std::exchange(used.newest, block);
  if (block->older != nullptr) block->older->newer = block;
  lock.unlock();
  Tape::Recorder::note_new(*block);
  return {block->address, block, &free_contents, {kDeviceType, device}};
}

std::string describe_largest_storages() {
  constexpr size_t kListed = 5;
  std::vector<std::pair<int64_t, std::string>> live;
  for (int device = 0; device < switches().device_count; ++device) {
    Usage& used = usage(static_cast<c10::DeviceIndex>(device));
    const std::lock_guard lock(used.mutex);
    for (const Block* block = used.newest; block != nullptr; block = block->older) {
      const engine::Hold value = block->get();
      if (!value || value->fill()) continue;  // It takes no memory.
      const Type& type = *value->type();
      live.emplace_back(block->bytes(), str(type.dtype, type.dims, " on tpu:", device));
    }
  }
  std::ranges::sort(live, std::greater());
  live.resize(std::min(live.size(), kListed));
  std::string text = live.empty() ? "" : " The largest live buffers:";
  for (const auto& [bytes, what] : live)
    text += str("\n  ", engine::readable_size(bytes), "  ", what);
  return text;
}

c10::Allocator* allocator() {
  static auto* instance = new Allocator();
  return instance;
}

}  // namespace torus::aten
