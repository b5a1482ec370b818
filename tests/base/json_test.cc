#include "base/json.h"

#include <limits>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json_node.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(JsonTest, RejectsExcessiveNesting) {
  EXPECT_OK(ParseJson(std::string(100, '[') + std::string(100, ']')));
  EXPECT_ERROR(ParseJson(std::string(100000, '[') + std::string(100000, ']')), kInvalidArgument,
               "nested more than 100");
}

TEST(JsonTest, SyntaxErrorIncludesPathAndLine) {
  const TempDirectory directory;
  ASSERT_OK(WriteFile(directory.path() / "bad.json", "{\n\"a\": ,\n}"));
  EXPECT_ERROR(ReadJsonFile(directory.path() / "bad.json"), kInvalidArgument,
               "bad.json: not valid JSON");
  EXPECT_ERROR(ReadJsonFile(directory.path() / "bad.json"), kInvalidArgument, "line 2");
}

TEST(JsonTest, GetMemberOrNullReturnsNullForMissingMemberOrNonObject) {
  const Json json = {{"a", 1}};
  EXPECT_EQ(GetMemberOrNull(json, "a"), 1);
  EXPECT_TRUE(GetMemberOrNull(json, "b").is_null());
  EXPECT_TRUE(GetMemberOrNull(json["a"], "a").is_null());
}

TEST(JsonNodeTest, ErrorsIncludePathAndValue) {
  const Json json = Json::parse(R"({"a": {"b": [true, "text"]}})");
  const JsonNode root(json);
  const std::vector<JsonNode> elements = root["a"]["b"].GetArrayElements().value();
  EXPECT_ERROR(elements[0].GetString(), kInvalidArgument, "a.b[0] must be a string, not true");
  EXPECT_ERROR(elements[1].GetBool(), kInvalidArgument,
               R"(a.b[1] must be true or false, not "text")");
  EXPECT_ERROR(root["a"]["c"].GetInt(0, 1), kInvalidArgument, "a.c is missing");
  EXPECT_ERROR(root.GetArrayElements(), kInvalidArgument, "expected an array, not an object");
}

TEST(JsonNodeTest, DefaultAppliesOnlyToNullOrMissingMember) {
  const Json json = Json::parse(R"({"null": null, "string": "7"})");
  const JsonNode root(json);
  EXPECT_EQ(root["null"].GetInt(0, 9, 3).value(), 3);
  EXPECT_EQ(root["missing"].GetString("default").value(), "default");
  EXPECT_ERROR(root["string"].GetInt(0, 9, 3), kInvalidArgument, "must be an integer");
}

TEST(JsonNodeTest, IntegerRangeIsInclusiveAndDoesNotWrap) {
  constexpr int kMax = std::numeric_limits<int>::max();
  for (const int value : {-1, kMax}) {
    EXPECT_EQ(JsonNode(Json(value)).GetInt(-1, kMax).value(), value);
  }
  for (const Json& value : Json::parse("[-2, 2147483648, 4294967297, 18446744073709551615]")) {
    EXPECT_ERROR(JsonNode(value).GetInt(-1, kMax), kInvalidArgument, "from -1 to 2147483647")
        << value;
  }
}

TEST(JsonNodeTest, OnlyGetIntegralNumberAcceptsFloatingPointLiteral) {
  EXPECT_EQ(JsonNode(Json(64.0)).GetIntegralNumber(0, 99).value(), 64);
  EXPECT_ERROR(JsonNode(Json(64.5)).GetIntegralNumber(0, 99), kInvalidArgument, "not 64.5");
  EXPECT_ERROR(JsonNode(Json(64.0)).GetInt(0, 99), kInvalidArgument, "not 64.0");
}

TEST(JsonNodeTest, CheckKeysReportsUnsupportedKey) {
  const Json json = {{"a", 1}, {"b", 2}};
  EXPECT_OK(JsonNode(json).CheckKeys({"a", "b", "c"}));
  EXPECT_ERROR(JsonNode(json).CheckKeys({"a"}), kInvalidArgument, R"("b" is not supported)");
}

TEST(JsonNodeTest, FormatValueTruncatesLongString) {
  const Json json = std::string(1000, 'x');
  EXPECT_EQ(JsonNode(json).FormatValue(), '"' + std::string(119, 'x') + "...");
}

}  // namespace
}  // namespace caravan
