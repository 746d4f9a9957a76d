#include <thread>

#include "ir/math.h"
#include "support.h"

namespace torus::testing {
namespace {

using engine::Hold;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Engine = DeviceTest;

const Type kPair{DType::kF32, {2}};

std::shared_ptr<ir::Fragment> increment() {
  auto fragment =
      fragment_of("increment", {kPair}, [](const ir::Values& x) { return ir::Values{x[0] + 1}; });
  fragment->overwrites = {0};
  return fragment;
}

/// Our builder accepts it, and XLA does not.
ir::FragmentRef uncompilable() {
  return fragment_of("aten::broken", {kPair},
                     [](const ir::Values& x) { return ir::Values{~x[0]}; });
}

TEST_F(Engine, FusesOpsAndReusesTheProgram) {
  const ir::FragmentRef op = increment();
  for (int round = 0; round < 3; ++round) {
    Hold x = upload({2}, {1, 2});
    for (int i = 0; i < 10; ++i) x = record(op, {x});
    EXPECT_THAT(read(x), ElementsAre(11, 12));
  }
  EXPECT_EQ(stats().compiles, 1);
  EXPECT_EQ(stats().launches, 3);
  EXPECT_EQ(device().memory().in_use(), 0);
}

TEST_F(Engine, ACompilerErrorNamesItsOpAndSparesTheRest) {
  const Hold x = upload({2}, {1, 2});
  const Hold before = record(increment(), {x});
  const Hold broken = record(uncompilable(), {before}, engine::Site::at({"train.py", 12}));
  const Hold dependent = record(increment(), {broken});
  const Hold after = record(increment(), {before});

  const auto blamed =
      ThrowsMessage<Error>(AllOf(HasSubstr("aten::broken"), HasSubstr("train.py:12")));
  EXPECT_THAT([&] { device().synchronize(); }, blamed);
  EXPECT_THAT(read(after), ElementsAre(3, 4));
  EXPECT_THAT([&] { read(dependent); }, blamed);
  EXPECT_THAT([&] { read(record(increment(), {dependent})); }, blamed);
  EXPECT_NO_THROW(device().synchronize());
}

TEST_F(Engine, AProgramThatCompilesOnlyOpByOpIsCountedAndWarnedOfOnce) {
  const auto region = std::make_shared<const engine::Region>(engine::Region{"not options"});
  const engine::Site site = engine::Site::at({"model.py", 7});
  for (const bool is_first : {true, false}) {
    std::vector<Hold> values{upload({2}, {1, 2})};
    for (int i = 0; i < 2; ++i) {
      engine::Op op = op_of(increment(), {values.back()}, values);
      op.region = region;
      op.site = site;
      device().record(std::move(op), engine::Mode::kFused, 0);
    }
    EXPECT_THAT(read(values.back()), ElementsAre(3, 4));
    const auto warning = stats().journal.take_warning();
    EXPECT_EQ(warning && warning->message.find("model.py:7") != std::string::npos, is_first);
  }
  EXPECT_EQ(stats().retries, 2);
}

TEST_F(Engine, ThreadsCanShareADevice) {
  const ir::FragmentRef op = increment();
  std::vector<std::vector<float>> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (std::vector<float>& result : results) {
    threads.emplace_back([&] {
      Hold x = upload({2}, {0, 1});
      for (int i = 0; i < 200; ++i) x = record(op, {x});
      result = read(x);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_THAT(results, ::testing::Each(ElementsAre(200, 201)));
}

}  // namespace
}  // namespace torus::testing
