// Fuzzes the reasoning and tool-call parsers. The first byte selects the formats, the second the
// chunk size, and the rest is the model's text.

#include <utility>

#include "base/ordered_json.h"
#include "base/utf8.h"
#include "server/chat/parsers/chat_output_parser.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

constexpr int kNumToolCallFormats = std::to_underlying(ToolCallFormat::kGranite) + 1;

struct ParsedChatOutput {
  bool operator==(const ParsedChatOutput&) const = default;

  std::string reasoning;
  std::string text;
  std::vector<ToolCall> calls;
};

ChatOutputOptions DecodeChatOutputOptions(uint8_t selector) {
  const bool has_reasoning = (selector & 0x80) != 0;
  return {.reasoning_format = DetectReasoningFormat(has_reasoning ? "<think>" : ""),
          .initial_reasoning_state = (selector & 0x40) != 0 ? ReasoningParser::State::kBlockStart
                                                            : ReasoningParser::State::kBeforeBlock,
          .tool_call_format = static_cast<ToolCallFormat>((selector & 0x1f) % kNumToolCallFormats),
          .tool_names = {"f", "g"},
          .stop_after_tool_call = (selector & 0x20) != 0};
}

ParsedChatOutput ParseInChunks(const ChatOutputOptions& options, absl::string_view bytes,
                               size_t chunk_size) {
  ChatOutputParser parser(options, /*sequence_index=*/0);
  Utf8Sanitizer sanitizer;
  ParsedChatOutput output;
  for (size_t offset = 0; offset < bytes.size(); offset += chunk_size) {
    const bool is_last = offset + chunk_size >= bytes.size();
    std::string text;
    std::string reasoning;
    sanitizer.Append(bytes.substr(offset, chunk_size), text);
    parser.ParseText(text, is_last, reasoning, output.calls);
    CheckOrAbort(IsValidUtf8(text) && IsValidUtf8(reasoning));
    output.text += text;
    output.reasoning += reasoning;
  }
  return output;
}

void FuzzChatOutput(absl::string_view input) {
  if (input.size() < 3) return;
  const ChatOutputOptions options = DecodeChatOutputOptions(input[0]);
  const absl::string_view bytes = input.substr(2);
  const ParsedChatOutput output = ParseInChunks(options, bytes, bytes.size());
  CheckOrAbort(output == ParseInChunks(options, bytes, 1 + static_cast<uint8_t>(input[1]) % 16));

  for (const ToolCall& call : output.calls) {
    const absl::StatusOr<OrderedJson> arguments = ParseOrderedJson(call.arguments);
    CheckOrAbort(arguments.ok() && arguments->is_object() && IsValidToolName(call.name));
    CheckOrAbort(!IsMistralFormat(options.tool_call_format) || IsMistralCallId(call.id));
  }
  if (output.calls.empty() && options.reasoning_format == nullptr && IsValidUtf8(bytes)) {
    CheckOrAbort(output.text == bytes);
  }
}

std::vector<std::string> MakeChatOutputSeeds() {
  const auto make_seed = [](ToolCallFormat format, int flags, const char* text) {
    return std::string{static_cast<char>(std::to_underlying(format) | flags), '\0'} + text;
  };
  using enum ToolCallFormat;
  return {make_seed(kHermes, 0x80,
                    "<think>\na\n</think>\n\nb\n<tool_call>\n"
                    R"({"name": "f", "arguments": {"a": [1, "\"é"]}})"
                    "\n</tool_call>"),
          make_seed(kHermes, 0x20, R"(<tool_call>{"name": "f", "arguments": "{\"a\": null}"})"),
          make_seed(kLlama3, 0,
                    R"({"type": "function", "function": {"name": "f", "parameters": {}}};)"),
          make_seed(kLlama3, 0, R"([f(a=(1, True), b='\x41\''), g()]<function=g>{}</function>)"),
          make_seed(kLlama3, 0, R"(<|python_tag|>f.call(a=None))"),
          make_seed(kMistralArray, 0, R"([TOOL_CALLS] [{"name": "f", "id": "abcdefghi"}])"),
          make_seed(kMistralCallId, 0, R"([TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1})"),
          make_seed(kGranite, 0xc0, R"(a</think><|tool_call|>[{"name": "g"}])")};
}

}  // namespace

FuzzTarget MakeChatOutputTarget() { return {FuzzChatOutput, MakeChatOutputSeeds}; }

}  // namespace caravan
