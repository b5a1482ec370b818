#include "base/ordered_json.h"

#include <string>

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(OrderedJsonTest, PreservesKeyOrderAndValueTypes) {
  const std::string text =
      R"({"z":[1,-2,3.5,18446744073709551615],"a":{"y":null,"b":true},"":"é"})";
  EXPECT_EQ(ParseOrderedJson(text)->dump(), text);
  EXPECT_EQ(ParseOrderedJson("7")->dump(), "7");
}

TEST(OrderedJsonTest, RepeatedKeyHasItsFirstPositionAndLastValue) {
  EXPECT_EQ(ParseOrderedJson(R"({"a": 1, "b": 2, "a": 3})")->dump(), R"({"a":3,"b":2})");
}

TEST(OrderedJsonTest, RejectsSyntaxErrorsWithABoundedMessage) {
  EXPECT_ERROR(ParseOrderedJson(""), kInvalidArgument, "not valid JSON");
  EXPECT_ERROR(ParseOrderedJson("{} x"), kInvalidArgument, "column 4");
  EXPECT_LT(ParseOrderedJson("\"" + std::string(10'000, 'a')).status().message().size(), 300);
}

TEST(OrderedJsonTest, LimitsTheDepth) {
  EXPECT_OK(ParseOrderedJson(std::string(100, '[') + std::string(100, ']')));
  EXPECT_ERROR(ParseOrderedJson(std::string(101, '[') + std::string(101, ']')), kInvalidArgument,
               "more than 100 levels");
}

TEST(OrderedJsonTest, EstimateCountsOnlyThePunctuationOutsideStrings) {
  EXPECT_EQ(EstimateOrderedJsonBytes(R"(["\",[{:"])"), EstimateOrderedJsonBytes(R"(["abcdef"])"));
  EXPECT_GT(EstimateOrderedJsonBytes("[1,2,3,44]"), EstimateOrderedJsonBytes(R"(["abcdef"])"));
}

}  // namespace
}  // namespace caravan
