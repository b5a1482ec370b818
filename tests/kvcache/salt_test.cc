#include "kvcache/salt.h"

#include <string>

#include "tests/support/testing.h"

namespace caravan {
namespace {

// Routers and disk caches depend on these bytes.
TEST(SaltTest, HasTheDocumentedFormat) {
  EXPECT_EQ(BuildSalt("", "salt"), "salt");
  std::string salt = BuildSalt("tenant", "salt");
  AppendAdapterToSalt("lora", "sha", salt);
  EXPECT_EQ(salt, "tenant\xFFsalt\xFDlora\xFDsha");
}

TEST(SaltTest, ParsingRecoversTheCacheSaltWhateverSurroundsIt) {
  for (const char* tenant : {"", "tenant"}) {
    for (const bool has_adapter : {false, true}) {
      for (const bool has_rope_length : {false, true}) {
        std::string suffix;
        if (has_adapter) AppendAdapterToSalt("lora", "sha", suffix);
        if (has_rope_length) AppendRopeLengthToSalt(4097, suffix);
        const std::string salt = BuildSalt(tenant, "salt") + suffix;
        const ParsedSalt parsed = ParseSalt(salt);
        EXPECT_EQ(std::string(parsed.without_tenant), "salt" + suffix);
        EXPECT_EQ(std::string(parsed.cache_salt), "salt");
        EXPECT_EQ(parsed.has_rope_length, has_rope_length);
      }
    }
  }
}

}  // namespace
}  // namespace caravan
