#include "engine/compiler.h"

#include <algorithm>

#include "pjrt/compile_options.h"

namespace torus::engine {

Compiler::Compiler(const pjrt::Client& client, CompilerSettings settings, Stats& stats)
    : client_(client),
      stats_(stats),
      options_(pjrt::encode_compile_options(settings.xla_flags)),
      key_prefix_(str(settings.plugin_identity, '\n', client.platform_name(), '\n',
                      client.platform_version(), '\n', client.kind_of(client.devices().at(0)), '\n',
                      options_.size(), ':', options_)),
      dump_directory_(std::move(settings.dump_directory)),
      disk_(std::move(settings.cache_directory), settings.cache_bytes) {
  const unsigned count = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads);
  for (unsigned i = 0; i < count; ++i) threads_.emplace_back([this] { work(); });
}

Compiler::~Compiler() {
  stop({});
  for (std::thread& thread : threads_) thread.join();
}

ProgramRef Compiler::find(Plan plan) {
  ProgramRef evicted;  // Freed once the lock is released.
  const std::lock_guard lock(mutex_);
  if (const auto found = programs_.find(&plan); found != programs_.end()) {
    ++stats_.memory_cache_hits;
    recent_.splice(recent_.begin(), recent_, found->second);
    return recent_.front();
  }

  std::promise<pjrt::Executable> promise;
  auto program = std::make_shared<const Program>(Program{std::move(plan), promise.get_future()});
  if (stopping_) return program;
  recent_.push_front(program);
  programs_.emplace(&program->plan, recent_.begin());
  if (recent_.size() > kMaxPrograms) {
    evicted = std::move(recent_.back());
    programs_.erase(&evicted->plan);
    recent_.pop_back();
  }
  jobs_.push_back({program, std::move(promise)});
  changed_.notify_one();
  return program;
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
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    {
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      ++running_;
      lock.unlock();
      try {
        job.promise.set_value(build(job.program->plan));
      } catch (const std::exception&) {
        job.promise.set_exception(std::current_exception());
      }
    }
    lock.lock();
    --running_;
    if (stopping_) changed_.notify_all();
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

pjrt::Executable Compiler::build(const Plan& plan) {
  const std::string text = plan.stablehlo();
  if (!dump_directory_.empty()) {
    require(write_atomically(dump_directory_ / (Digest::of(text).hex() + ".mlir"), text),
            "cannot write to TORUS_DUMP_DIR, ", dump_directory_);
  }
  const std::string key = key_prefix_ + text;
  if (auto executable = load(key)) return std::move(*executable);
  const DiskCache::Claim claim = disk_.claim(key);
  if (auto executable = load(key)) return std::move(*executable);

  const auto start = std::chrono::steady_clock::now();
  pjrt::Executable executable = client_.compile(text, options_);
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
