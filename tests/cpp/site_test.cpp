#include "engine/site.h"

#include <set>

#include "support.h"

namespace torus::testing {
namespace {

using engine::Site;

TEST(Sites, AreSharedByEqualPlacesOnly) {
  const Site site = Site::at({"a.py", 1, "f"}, 4);
  EXPECT_EQ(Site::at({"a.py", 1, "f"}, 4).id, site.id);
  EXPECT_NE(Site::at({"a.py", 1, "f"}, 5).id, site.id);
  EXPECT_NE(Site::at({"a.py", 2, "f"}, 4).id, site.id);
}

TEST(Sites, OfCodeThatIsGoneStayForAWhileAndThenMakeRoom) {
  const Site live = Site::at({"live.py", 7});
  Site::at({"live.py", 7}).release();
  std::set<uint32_t> ids;
  Site previous;
  for (uint32_t line = 1; line < 3 * Site::kMaxReleased; ++line) {
    const Site site = Site::at({"generated.py", line});
    site.release();
    ASSERT_EQ(previous.location().line, line - 1);
    ids.insert(site.id);
    previous = site;
  }
  EXPECT_LE(ids.size(), Site::kMaxReleased + 1);
  EXPECT_EQ(live.describe(), "at live.py:7");
}

}  // namespace
}  // namespace torus::testing
