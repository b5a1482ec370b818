#include "scheduler/speculation/ngram_proposer.h"

#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::FieldsAre;
using testing::Optional;

std::optional<NgramProposer::Proposal> ProposeNgramToken(const std::vector<TokenId>& tokens,
                                                         const std::vector<TokenId>& draft = {}) {
  NgramProposer proposer;
  proposer.ProposeToken(std::span(tokens).first(1));
  return proposer.ProposeToken(tokens, draft);
}

TEST(NgramProposerTest, ContinuesTheLongestMatch) {
  EXPECT_EQ(ProposeNgramToken({1, 2, 3, 4, 2}), std::nullopt);
  EXPECT_THAT(ProposeNgramToken({1, 2, 3, 4, 5, 1, 2}), Optional(FieldsAre(3, 2)));
  EXPECT_THAT(ProposeNgramToken({0, 1, 2, 3, 4, 5, 1, 2, 9, 0, 1, 2}), Optional(FieldsAre(3, 3)));
}

TEST(NgramProposerTest, AMatchIncludesTheDraft) {
  EXPECT_THAT(ProposeNgramToken({1, 2, 3, 4, 5, 1}, {2, 3}), Optional(FieldsAre(4, 3)));
  EXPECT_EQ(ProposeNgramToken({1, 2, 3, 4, 5, 1}, {2, 9}), std::nullopt);
  // The continuation of a periodic sequence is in the draft itself.
  EXPECT_THAT(ProposeNgramToken({1, 2, 1, 2, 1}, {2, 1}), Optional(FieldsAre(2, 5)));
}

}  // namespace
}  // namespace caravan
