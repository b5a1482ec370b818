#include "server/api/wire_format.h"

#include <functional>
#include <string>
#include <vector>

#include "caravan/v1/inference.pb.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

absl::StatusOr<int64_t> EstimateRequestBytes(absl::string_view serialized) {
  return EstimateParsedBytes(*v1::GenerateRequest::descriptor(), serialized);
}

TEST(WireFormatTest, EstimateBoundsEveryKindOfRepeatedField) {
  using Request = v1::GenerateRequest;
  const std::vector<std::function<void(Request&, int)>> add_element_functions = {
      [](Request& request, int) { request.add_prompt_token_ids(1); },
      [](Request& request, int) { request.add_stop(""); },
      [](Request& request, int) { request.add_bad_words(std::string(100, 'a')); },
      [](Request& request, int) { request.mutable_retention()->add_ranges(); },
      [](Request& request, int i) { (*request.mutable_sampling()->mutable_logit_bias())[i] = 1; },
      [](Request& request, int) { request.add_messages()->add_tool_calls(); },
      [](Request& request, int) { request.add_tools()->mutable_function(); },
      [](Request& request, int i) {
        auto& fields =
            *request.mutable_chat_template_kwargs()->mutable_struct_value()->mutable_fields();
        fields[std::to_string(i)].mutable_struct_value();
      },
      [](Request& request, int) { request.MergeFromString("\x98\x06\x01"); }};  // Field 99.
  for (const auto& add_element : add_element_functions) {
    Request request;
    for (int i = 0; i < 1025; ++i) add_element(request, i);
    const std::string serialized = request.SerializeAsString();
    Request parsed;
    ASSERT_TRUE(parsed.ParseFromString(serialized));
    const int64_t estimated_bytes = EstimateRequestBytes(serialized).value();
    EXPECT_GE(estimated_bytes, parsed.SpaceUsedLong());
    EXPECT_LE(estimated_bytes, 16 * parsed.SpaceUsedLong());
  }
}

TEST(WireFormatTest, RejectsMalformedMessages) {
  EXPECT_ERROR(EstimateRequestBytes("\x0A\x01\xFF"), kInvalidArgument, "prompt");
  // A truncated string, a truncated varint, a group and a truncated nested field.
  for (const char* serialized : {"\x0A\x05text", "\x18\x80", "\x0B\x0C", "\x6A\x01\x10"}) {
    EXPECT_ERROR(EstimateRequestBytes(serialized), kInvalidArgument, "malformed");
  }
}

TEST(WireFormatTest, LimitsTheDepthOfValues) {
  v1::GenerateRequest request;
  google::protobuf::Value* value = request.mutable_tool_choice();
  for (int depth = 0; depth < 60; ++depth) value = value->mutable_list_value()->add_values();
  EXPECT_ERROR(EstimateRequestBytes(request.SerializeAsString()), kInvalidArgument,
               "more than 100 levels");
}

TEST(WireFormatTest, FindStringFieldReturnsTheLastOccurrence) {
  EXPECT_EQ(FindStringField(1, "\x0A\x01x\x18\x01\x0A\x02yz\x3A\x01s"), "yz");
  EXPECT_EQ(FindStringField(2, "\x0A\x01x"), "");
}

}  // namespace
}  // namespace caravan
