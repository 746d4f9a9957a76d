#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

namespace torus::engine {

/// Executables on disk, shared by any number of processes and hosts. No failure of the disk is an
/// error here: it only makes a lookup miss. `docs/cache.md` has the format.
class DiskCache {
 public:
  /// Keeps other processes from compiling the same key, until it is destroyed or its process dies.
  class Claim {
   public:
    Claim() = default;
    Claim(std::filesystem::path path, std::filesystem::perms permissions);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

   private:
    std::filesystem::path path_;
    int descriptor_ = -1;
  };

  /// A limit of 0 turns the cache off. A private cache makes files for their owner alone, and loads
  /// none that another user could have written.
  DiskCache(std::filesystem::path directory, int64_t limit_bytes, bool is_private = false);

  std::optional<std::string> load(const std::string& key) const;
  void store(const std::string& key, const std::string& payload);
  /// Waits for any other process that has claimed `key`.
  Claim claim(const std::string& key) const;

 private:
  std::filesystem::path path_for(const std::string& key, const char* suffix) const;
  std::filesystem::perms permissions() const;
  void make_directory() const;
  /// Deletes the entries that were used longest ago until the rest fit. Returns the rest's size.
  int64_t evict() const;

  std::filesystem::path directory_;
  int64_t limit_bytes_;
  bool is_private_;

  std::mutex mutex_;
  /// How much more we may write before looking at the directory again.
  int64_t allowance_ = 0;
};

/// Writes through a temporary file, so that a reader sees all of it or none. False on any failure.
bool write_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace torus::engine
