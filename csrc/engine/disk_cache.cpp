#include "engine/disk_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/hash.h"

namespace torus::engine {
namespace {

namespace fs = std::filesystem;

// The last byte is the format's version. An entry of another version is a miss.
constexpr std::array<char, 8> kMagic{'T', 'O', 'R', 'U', 'S', 'X', '\0', 1};
constexpr const char* kEntrySuffix = ".torus";
constexpr const char* kLockSuffix = ".torus-lock";
constexpr const char* kTemporarySuffix = ".torus-tmp";

/// After this long, the holder of a claim is taken to be stuck.
constexpr std::chrono::minutes kLongestClaim{20};
/// After this long, a lock or temporary file is taken to be left from a crash.
constexpr std::chrono::hours kOldestLeftover{1};

struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t key_size = 0;
  uint64_t payload_size = 0;
  Digest payload_digest;
};

bool try_lock(int descriptor) {
  // Unlike flock, this reaches other hosts over NFS; unlike a classic lock, it excludes threads.
  struct flock whole_file{};
  whole_file.l_type = F_WRLCK;
  whole_file.l_whence = SEEK_SET;
  return fcntl(descriptor, F_OFD_SETLK, &whole_file) == 0;
}

}  // namespace

bool write_atomically(const fs::path& path, std::string_view bytes) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::random_device random;
  fs::path temporary = path;
  temporary.replace_extension(str(std::hex, '.', random(), random(), kTemporarySuffix));

  std::ofstream file(temporary, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
  if (file) fs::rename(temporary, path, error);
  if (file && !error) return true;
  fs::remove(temporary, error);
  return false;
}

DiskCache::Claim::Claim(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) return;
  const auto deadline = std::chrono::steady_clock::now() + kLongestClaim;
  // Any other errno means that the file system has no locks, and then we simply compile.
  while (!try_lock(descriptor_) && (errno == EAGAIN || errno == EACCES || errno == EINTR) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

DiskCache::Claim::~Claim() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  // Closing would not unlock while a forked child, such as a loader's worker, has the descriptor.
  struct flock whole_file{};
  whole_file.l_type = F_UNLCK;
  fcntl(descriptor_, F_OFD_SETLK, &whole_file);
  close(descriptor_);
}

DiskCache::DiskCache(fs::path directory, int64_t limit_bytes)
    : directory_(std::move(directory)), limit_bytes_(limit_bytes) {}

fs::path DiskCache::path_for(const std::string& key, const char* suffix) const {
  return directory_ / (Digest::of(key).hex() + suffix);
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  if (limit_bytes_ == 0) return std::nullopt;
  const fs::path path = path_for(key, kEntrySuffix);
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size < sizeof(Header) + key.size()) return std::nullopt;

  std::ifstream file(path, std::ios::binary);
  Header header;
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  if (!file || header.magic != kMagic || header.key_size != key.size() ||
      header.payload_size != size - sizeof header - key.size()) {
    return std::nullopt;
  }
  std::string stored_key(key.size(), '\0');
  std::string payload(header.payload_size, '\0');
  file.read(stored_key.data(), static_cast<std::streamsize>(stored_key.size()));
  file.read(payload.data(), static_cast<std::streamsize>(payload.size()));
  if (!file || stored_key != key || Digest::of(payload) != header.payload_digest) {
    return std::nullopt;
  }
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return payload;
}

void DiskCache::store(const std::string& key, const std::string& payload) {
  const auto size = static_cast<int64_t>(sizeof(Header) + key.size() + payload.size());
  if (size > limit_bytes_) return;
  const Header header{.key_size = key.size(),
                      .payload_size = payload.size(),
                      .payload_digest = Digest::of(payload)};
  const std::string bytes =
      std::string(reinterpret_cast<const char*>(&header), sizeof header) + key + payload;
  if (!write_atomically(path_for(key, kEntrySuffix), bytes)) return;

  const std::lock_guard lock(mutex_);
  allowance_ -= size;
  // Other processes write too, so never trust an old count for long.
  if (allowance_ < 0) allowance_ = std::min(limit_bytes_ - evict(), limit_bytes_ / 64);
}

DiskCache::Claim DiskCache::claim(const std::string& key) const {
  if (limit_bytes_ == 0) return {};
  std::error_code error;
  fs::create_directories(directory_, error);
  return Claim(path_for(key, kLockSuffix));
}

int64_t DiskCache::evict() const {
  struct Entry {
    fs::file_time_type used;
    int64_t size;
    fs::path path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  const auto now = fs::file_time_type::clock::now();
  std::error_code listing;
  for (fs::directory_iterator file(directory_, listing), end; !listing && file != end;
       file.increment(listing)) {
    std::error_code error;
    const auto size = static_cast<int64_t>(file->file_size(error));
    if (error) continue;
    const auto used = file->last_write_time(error);
    if (error) continue;
    const fs::path suffix = file->path().extension();
    if (suffix == kEntrySuffix) {
      entries.push_back({used, size, file->path()});
      total += size;
    } else if ((suffix == kLockSuffix || suffix == kTemporarySuffix) &&
               now - used > kOldestLeftover) {
      fs::remove(file->path(), error);
    }
  }
  if (total <= limit_bytes_) return total;

  // Going below the limit spares the next stores a listing each.
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= limit_bytes_ - limit_bytes_ / 8) break;
    std::error_code error;
    fs::remove(entry.path, error);
    if (!error) total -= entry.size;
  }
  return total;
}

}  // namespace torus::engine
