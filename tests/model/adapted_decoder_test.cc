// The decoder with the adapters of tests/data/adapters, which make_adapter_reference.py generates.

#include "tests/model/fixture_scoring.h"
#include "tests/model/reference_fixture.h"

namespace caravan {
namespace {

void ExpectAdapterMatchesPeft(const std::string& name, ScoringOptions options) {
  options.adapter_directory = GetTestDataPath("adapters") / name;
  const Json reference = ReadJsonFile(*options.adapter_directory / "reference.json").value();
  const TempDirectory directory;
  WriteFixtureModel(ReadFixture(reference["base_fixture"]), directory.path());
  ExpectAsAccurateAsTransformers(name, reference,
                                 ScoreFixture(directory.path(), reference, options));
}

using AdaptedDecoderTest = DeviceTest;

TEST_P(AdaptedDecoderTest, EveryAdapterIsAsAccurateAsPeftInBf16) {
  for (const char* name : {"all_linear", "fused", "lm_head", "patterns"}) {
    ExpectAdapterMatchesPeft(name, {MakeSingleDeviceSet(GetParam())});
  }
}

TEST_ON_EVERY_DEVICE(AdaptedDecoderTest);

// The base model of all_linear replicates its KV head.
LABELED_TEST(ShardedAdapterTest, EveryAdapterIsAsAccurateAsPeftInBf16, kShardedLabel) {
  if (GetDeviceSetUnderTest().max_shards < 2) GTEST_SKIP() << "max_shards is less than 2";
  for (const char* name : {"all_linear", "fused", "lm_head", "patterns"}) {
    ExpectAdapterMatchesPeft(name, {.num_shards = 2});
  }
}

}  // namespace
}  // namespace caravan
