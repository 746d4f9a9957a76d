#include "engine/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/hash.h"

namespace torus::engine {
namespace {

namespace fs = std::filesystem;

// The last byte is the format's version. An entry of another version is a miss.
constexpr std::array<char, 8> kMagic{'T', 'O', 'R', 'U', 'S', 'X', '\0', 2};
constexpr const char* kEntrySuffix = ".torus";
constexpr const char* kLockSuffix = ".torus-lock";
constexpr const char* kTemporarySuffix = ".torus-tmp";

constexpr auto kAsUmaskAllows = static_cast<fs::perms>(0666);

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

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

/// Null on failure. Unlike a stream, it has a descriptor, and permissions from its first moment.
File open_file(const fs::path& path, int flags, fs::perms permissions = fs::perms::none) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, static_cast<mode_t>(permissions));
  if (descriptor < 0) return nullptr;
  File file(fdopen(descriptor, (flags & O_WRONLY) != 0 ? "wb" : "rb"));
  if (!file) close(descriptor);
  return file;
}

bool is_ours_alone(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool write_and_rename(const fs::path& path, std::string_view bytes, fs::perms permissions) {
  std::random_device random;
  fs::path temporary = path;
  temporary.replace_extension(str(std::hex, '.', random(), random(), kTemporarySuffix));

  File file = open_file(temporary, O_WRONLY | O_CREAT | O_EXCL, permissions);
  if (!file) return false;
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                       std::fclose(file.release()) == 0;
  std::error_code error;
  if (written) fs::rename(temporary, path, error);
  if (written && !error) return true;
  fs::remove(temporary, error);
  return false;
}

}  // namespace

bool write_atomically(const fs::path& path, std::string_view bytes) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  return write_and_rename(path, bytes, kAsUmaskAllows);
}

DiskCache::Claim::Claim(fs::path path, fs::perms permissions)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
                       static_cast<mode_t>(permissions))) {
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

DiskCache::DiskCache(fs::path directory, int64_t limit_bytes, bool is_private)
    : directory_(std::move(directory)), limit_bytes_(limit_bytes), is_private_(is_private) {}

fs::perms DiskCache::permissions() const {
  return is_private_ ? fs::perms::owner_read | fs::perms::owner_write : kAsUmaskAllows;
}

void DiskCache::make_directory() const {
  fs::path made;
  for (const fs::path& part : directory_) {
    mkdir((made /= part).c_str(), is_private_ ? S_IRWXU : ACCESSPERMS);
  }
}

fs::path DiskCache::path_for(const std::string& key, const char* suffix) const {
  return directory_ / (Digest::of(key).hex() + suffix);
}

std::optional<std::string> DiskCache::load(const std::string& key) const {
  if (limit_bytes_ == 0) return std::nullopt;
  const fs::path path = path_for(key, kEntrySuffix);
  // The open file is what is judged, since its name could be given to another at any time.
  const File file = open_file(path, O_RDONLY | O_NONBLOCK | (is_private_ ? O_NOFOLLOW : 0));
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !S_ISREG(status.st_mode) ||
      (is_private_ && !is_ours_alone(status))) {
    return std::nullopt;
  }
  const auto size = static_cast<uint64_t>(status.st_size);
  const auto read = [&](void* into, size_t count) {
    return std::fread(into, 1, count, file.get()) == count;
  };

  Header header;
  if (size < sizeof header + key.size() || !read(&header, sizeof header) ||
      header.magic != kMagic || header.key_size != key.size() ||
      header.payload_size != size - sizeof header - key.size()) {
    return std::nullopt;
  }
  std::string stored_key(key.size(), '\0');
  std::string payload(header.payload_size, '\0');
  if (!read(stored_key.data(), stored_key.size()) || !read(payload.data(), payload.size()) ||
      stored_key != key || Digest::of(payload) != header.payload_digest) {
    return std::nullopt;
  }
  std::error_code error;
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
  make_directory();
  if (!write_and_rename(path_for(key, kEntrySuffix), bytes, permissions())) return;

  const std::lock_guard lock(mutex_);
  allowance_ -= size;
  // Other processes write too, so never trust an old count for long.
  if (allowance_ < 0) allowance_ = std::min(limit_bytes_ - evict(), limit_bytes_ / 64);
}

DiskCache::Claim DiskCache::claim(const std::string& key) const {
  if (limit_bytes_ == 0) return {};
  make_directory();
  return {path_for(key, kLockSuffix), permissions()};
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
