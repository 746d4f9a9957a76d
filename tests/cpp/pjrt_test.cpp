#include "pjrt/compile_options.h"
#include "support.h"

namespace torus::testing {
namespace {

using namespace std::string_literals;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(CompileOptions, EncodeAPortableProgramForOneDevice) {
  EXPECT_EQ(pjrt::encode_compile_options({}),
            "\x1a\x15\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x20\x01\x28\x01"
            "\xb8\x01\x01"  // One process.
            "\xc8\x01\x1d"  // The usual effort to fit in memory.
            "\x20\x01"s);
}

TEST(CompileOptions, CarryFlagsAsOverrides) {
  EXPECT_THAT(pjrt::encode_compile_options({{"x", true}}),
              ::testing::EndsWith("\x3a\x07\x0a\x01x\x12\x02\x10\x01"));
}

TEST(Plugin, NamesAFileThatIsMissing) {
  EXPECT_THAT([] { pjrt::Plugin::load("/no/such/plugin.so"); },
              ThrowsMessage<Error>(HasSubstr("/no/such/plugin.so")));
}

TEST(Plugin, RefusesALibraryThatIsNoPlugin) {
  EXPECT_THAT([] { pjrt::Plugin::load("libm.so.6"); },
              ThrowsMessage<Error>(HasSubstr("not a PJRT plugin")));
}

TEST(Client, TurnsACompilerErrorIntoAnException) {
  const pjrt::Client client(pjrt::Plugin::load(TORUS_CPU_PLUGIN), {});
  EXPECT_THROW(client.compile("not a module", pjrt::encode_compile_options({})), Error);
  EXPECT_THROW(client.deserialize("not an executable"), Error);
}

}  // namespace
}  // namespace torus::testing
