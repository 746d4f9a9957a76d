#include "engine/compiler.h"

#include <malloc.h>

#include <algorithm>

#include "engine/mappings.h"
#include "engine/timeline.h"
#include "pjrt/compile_options.h"

namespace torus::engine {

CacheKeys::CacheKeys(const std::string& plugin_identity, const std::string& platform,
                     const std::string& device_kind, const std::string& options)
    : prefix(str(plugin_identity, '\n', platform, '\n', device_kind, '\n', options.size(), ':',
                 options)) {}

std::string CacheKeys::of(const std::string& own_options, const std::string& text) const {
  return prefix + (own_options.empty() ? "" : str(own_options.size(), ':', own_options)) + text;
}

Compiler::Compiler(const pjrt::Client& client, CompilerSettings settings, Stats& stats)
    : client_(client),
      stats_(stats),
      dialect_(client.is_on_host() ? ir::Dialect::kCpu : ir::Dialect::kAccelerator),
      options_(pjrt::encode_compile_options(settings.xla_flags)),
      keys_(settings.plugin_identity, client.platform_name(),
            client.kind_of(client.devices().at(0)), options_),
      dry_run_(settings.dry_run),
      audit_(std::move(settings.audit)),
      dump_directory_(std::move(settings.dump_directory)),
      disk_(std::move(settings.cache_directory), settings.cache_bytes, settings.cache_is_private) {
  const unsigned count = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads);
  for (unsigned i = 0; i < count; ++i) threads_.emplace_back([this] { work(); });
}

Compiler::~Compiler() {
  stop({});
  for (std::thread& thread : threads_) thread.join();
}

void Compiler::check_options(const std::string& options) const {
  if (dry_run_) return;  // They are for another compiler.
  client_.compile("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }",
                  options_ + options);
}

pjrt::Executable Compiler::compile_now(const Plan& plan) const {
  return client_.compile(plan.stablehlo(dialect_), options_ + plan.options_in(dialect_));
}

Compiler::Found Compiler::find(Plan plan, const std::vector<Site>& sites) {
  ProgramRef evicted;  // Freed once the lock is released.
  const std::lock_guard lock(mutex_);
  if (const auto found = programs_.find(&plan); found != programs_.end()) {
    ++stats_.memory_cache_hits;
    recent_.splice(recent_.begin(), recent_, found->second);
    return {recent_.front()};
  }

  std::promise<pjrt::Executable> promise;
  std::string name = plan.name(sites);
  auto program = std::make_shared<const Program>(
      Program{std::move(plan), sites, std::move(name), promise.get_future()});
  if (stopping_) return {program};
  recent_.push_front(program);
  programs_.emplace(&program->plan, recent_.begin());
  if (recent_.size() > kMaxPrograms) evicted = evict_oldest();
  if (!dry_run_) jobs_.push_back({program, std::move(promise)});
  changed_.notify_one();
  return {program, true};
}

ProgramRef Compiler::evict_oldest() {
  ProgramRef evicted = std::move(recent_.back());
  programs_.erase(&evicted->plan);
  recent_.pop_back();
  return evicted;
}

// The CPU plugin maps memory for each kernel that it loads, and crashes once Linux refuses.
void Compiler::make_room_for(const Plan& plan) {
  constexpr double kMostMappings = 0.6;
  constexpr size_t kFewestPrograms = 64;
  // Counting mappings takes milliseconds, so it waits for this many operations or for 20 programs.
  constexpr int64_t kOperationsBetweenCounts = 4000;
  {
    const std::lock_guard lock(mutex_);
    unchecked_operations_ += std::max(plan.operation_count(), kOperationsBetweenCounts / 20);
    if (unchecked_operations_ < kOperationsBetweenCounts) return;
    unchecked_operations_ = 0;
  }
  while (share_of_mappings_in_use() > kMostMappings) {
    std::vector<ProgramRef> evicted;  // Freed once the lock is released.
    const std::lock_guard lock(mutex_);
    if (recent_.size() <= kFewestPrograms) return;
    for (size_t count = recent_.size() / 4; count > 0; --count) evicted.push_back(evict_oldest());
  }
}

bool Compiler::stop(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  jobs_.clear();  // A broken promise wakes whoever waits for it.
  changed_.notify_all();
  return changed_.wait_for(lock, patience, [&] { return running_ == 0; });
}

void Compiler::work() {
  std::unique_lock lock(mutex_);
  const auto is_needed = [&] { return stopping_ || !jobs_.empty(); };
  while (true) {
    changed_.wait(lock, is_needed);
    if (stopping_) return;
    {
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      ++running_;
      lock.unlock();
      try {
        const Program& program = *job.program;
        const auto start = Timeline::Clock::now();
        pjrt::Executable executable = build(program);
        if (Timeline::is_on()) {
          Timeline::add({.kind = Timeline::Kind::kCompile,
                         .name = program.name,
                         .sites = program.sites,
                         .steps = program.plan.steps,
                         .start = start});
        }
        job.promise.set_value(std::move(executable));
      } catch (const std::exception&) {
        job.promise.set_exception(std::current_exception());
      }
    }
    lock.lock();
    --running_;
    if (stopping_) changed_.notify_all();
    if (running_ == 0 && !changed_.wait_for(lock, std::chrono::seconds(1), is_needed)) {
      // A compiler leaves hundreds of megabytes free in heaps that no other thread uses.
      lock.unlock();
      malloc_trim(0);
      lock.lock();
    }
  }
}

std::optional<pjrt::Executable> Compiler::load(const std::string& key) {
  const std::optional<std::string> bytes = disk_.load(key);
  if (!bytes) return std::nullopt;
  try {
    pjrt::Executable executable = client_.deserialize(*bytes);
    ++stats_.disk_cache_hits;
    return executable;
  } catch (const Error&) {
    return std::nullopt;  // It is compiled again, and the entry is replaced.
  }
}

pjrt::Executable Compiler::build(const Program& program) {
  const Plan& plan = program.plan;
  make_room_for(plan);
  const std::string text = plan.stablehlo(dialect_);
  const std::string own_options = plan.options_in(dialect_);
  const auto labelled = [&] { return plan.stablehlo(dialect_, program.sites); };
  if (!dump_directory_.empty()) {
    require(write_atomically(dump_directory_ / (Digest::of(text).hex() + ".mlir"), labelled()),
            "cannot write to TORUS_DUMP, ", dump_directory_);
  }
  const std::string key = keys_.of(own_options, text);
  if (auto executable = load(key)) return std::move(*executable);
  const DiskCache::Claim claim = disk_.claim(key);
  if (auto executable = load(key)) return std::move(*executable);

  const auto start = std::chrono::steady_clock::now();
  pjrt::Executable executable = client_.compile(labelled(), options_ + own_options);
  stats_.compile_nanoseconds += (std::chrono::steady_clock::now() - start).count();
  stats_.compiled_operations += plan.operation_count();
  ++stats_.compiles;
  try {
    disk_.store(key, executable.serialize());
  } catch (const Error&) {
    return executable;  // Not every plugin can serialize every program.
  }
  return executable;
}

}  // namespace torus::engine
