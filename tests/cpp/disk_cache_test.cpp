#include "engine/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <future>

#include "support.h"

namespace torus::testing {
namespace {

namespace fs = std::filesystem;

class Disk : public ::testing::Test {
 protected:
  fs::path only_file() const { return fs::directory_iterator(folder.path())->path(); }

  ScratchFolder folder;
  engine::DiskCache cache{folder.path(), 1 << 20};
};

TEST_F(Disk, ReturnsWhatWasStoredUnderThatKeyOnly) {
  cache.store("key", "payload");
  EXPECT_EQ(cache.load("key"), "payload");
  EXPECT_EQ(cache.load("other"), std::nullopt);
}

TEST_F(Disk, MissesWhicheverByteIsDamagedOrMissing) {
  cache.store("key", "payload");
  const fs::path path = only_file();
  std::stringstream read;
  read << std::ifstream(path).rdbuf();
  const std::string intact = read.str();
  for (size_t i = 0; i < intact.size(); ++i) {
    std::string damaged = intact;
    damaged[i] ^= 1;
    for (const std::string& bytes : {damaged, intact.substr(0, i), intact + "x"}) {
      std::ofstream(path) << bytes;
      EXPECT_EQ(cache.load("key"), std::nullopt) << "at byte " << i;
    }
  }
}

TEST_F(Disk, StaysWithinItsLimitAndKeepsWhatIsInUse) {
  const std::string payload(100 << 10, 'x');
  cache.store("in use", payload);
  for (int i = 0; i < 40; ++i) {
    // File times are coarse, so make the entries look older by hand.
    for (const auto& file : fs::directory_iterator(folder.path())) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::seconds(1));
    }
    ASSERT_TRUE(cache.load("in use"));
    cache.store(std::to_string(i), payload);
    uintmax_t total = 0;
    for (const auto& file : fs::directory_iterator(folder.path())) total += file.file_size();
    ASSERT_LE(total, 1 << 20);
  }
  EXPECT_TRUE(cache.load("39"));
  EXPECT_FALSE(cache.load("0"));
}

TEST_F(Disk, EvictsNothingButItsOwnEntries) {
  std::ofstream(folder.path() / "notes.txt") << std::string(2 << 20, 'x');
  for (int i = 0; i < 4; ++i) cache.store(std::to_string(i), std::string(500 << 10, 'x'));
  EXPECT_TRUE(fs::exists(folder.path() / "notes.txt"));
}

TEST_F(Disk, ASecondClaimWaitsForTheFirst) {
  std::future<std::optional<std::string>> second;
  {
    const auto claim = cache.claim("key");
    second = std::async(std::launch::async, [&] {
      const auto mine = cache.claim("key");
      return cache.load("key");
    });
    EXPECT_EQ(second.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    cache.store("key", "payload");
  }
  EXPECT_EQ(second.get(), "payload");
}

TEST_F(Disk, APrivateCacheIsItsOwnersAloneUnderAnyUmask) {
  const mode_t previous = umask(0);
  engine::DiskCache own(folder.path() / "a/b", 1 << 20, /*is_private=*/true);
  const auto claim = own.claim("key");
  own.store("key", "payload");
  umask(previous);
  EXPECT_EQ(own.load("key"), "payload");
  for (const auto& file : fs::recursive_directory_iterator(folder.path())) {
    EXPECT_EQ(file.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << file.path();
  }
}

TEST_F(Disk, APrivateCacheLoadsNothingThatOthersCouldHaveWritten) {
  const engine::DiskCache own(folder.path(), 1 << 20, /*is_private=*/true);
  cache.store("key", "payload");
  const fs::path entry = only_file();
  const auto is_only_shared = [&] { return !own.load("key") && cache.load("key"); };
  for (const int mode : {0664, 0646}) {
    fs::permissions(entry, static_cast<fs::perms>(mode));
    EXPECT_TRUE(is_only_shared());
  }
  fs::permissions(entry, static_cast<fs::perms>(0644));
  EXPECT_TRUE(own.load("key"));

  fs::rename(entry, folder.path() / "elsewhere");
  fs::create_symlink("elsewhere", entry);
  EXPECT_TRUE(is_only_shared());

  fs::rename(folder.path() / "elsewhere", entry);
  if (geteuid() != 0) return;  // Only root can give a file away.
  ASSERT_EQ(chown(entry.c_str(), 1, 1), 0);
  EXPECT_TRUE(is_only_shared());
}

TEST(DiskCache, OnlyMissesWhereItCannotWrite) {
  engine::DiskCache cache("/dev/null/cache", 1 << 20);
  const auto claim = cache.claim("key");
  cache.store("key", "payload");
  EXPECT_EQ(cache.load("key"), std::nullopt);
}

}  // namespace
}  // namespace torus::testing
