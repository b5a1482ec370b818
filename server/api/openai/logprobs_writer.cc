#include "server/api/openai/logprobs_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/utf8.h"
#include "server/api/token_text.h"

namespace caravan {
namespace {

// Writes enough digits that a client's double equals the float, as it does over gRPC.
std::string FormatLogprob(float logprob) {
  if (!std::isfinite(logprob)) return "-9999.0";  // JSON has no infinity; this is OpenAI's value.
  std::array<char, 32> buffer;
  return {buffer.data(), std::to_chars(buffer.begin(), buffer.end(), double{logprob}).ptr};
}

// Returns the token at `position`, and then its first `num_alternatives` alternatives.
std::span<const TokenLogprob> GetLogprobRow(const LogprobTable& table, int position,
                                            int num_alternatives) {
  return std::span(table.entries)
      .subspan(size_t{1} * position * (1 + table.num_alternatives), 1 + num_alternatives);
}

// Returns the indices of a row's alternatives, and then 0 unless the row's token is among them.
std::vector<int> ListDistinctEntries(std::span<const TokenLogprob> row) {
  auto indices = std::ranges::to<std::vector>(std::views::iota(1, static_cast<int>(row.size())));
  if (!std::ranges::contains(row.subspan(1), row[0].token, &TokenLogprob::token)) {
    indices.push_back(0);
  }
  return indices;
}

absl::string_view GetSeparator(int index) { return index == 0 ? "" : ","; }

}  // namespace

JsonFragments LogprobsWriter::GenerateChatLogprobs(const LogprobTable& logprobs) const {
  const auto append_alternative = [this](std::string* output, const TokenLogprob& entry) {
    absl::StrAppend(output, "{", FormatChatMembers(entry), "}");
  };
  co_yield R"({"content":[)";
  for (int position = 0; position < logprobs.num_positions(); ++position) {
    const auto row = GetLogprobRow(logprobs, position, logprobs.num_alternatives);
    co_yield absl::StrCat(GetSeparator(position), "{", FormatChatMembers(row[0]),
                          R"(,"top_logprobs":[)",
                          absl::StrJoin(row.subspan(1), ",", append_alternative), "]}");
  }
  co_yield R"(],"refusal":null})";
}

JsonFragments LogprobsWriter::GenerateCompletionLogprobs(std::optional<EchoedPrompt> prompt,
                                                         const LogprobTable& logprobs,
                                                         int num_alternatives,
                                                         int64_t& text_offset) const {
  const int num_prompt_tokens = prompt ? 1 + prompt->logprobs.num_positions() : 0;
  const int num_tokens = num_prompt_tokens + logprobs.num_positions();
  // Empty for the prompt's first token.
  const auto get_row = [&](int index) -> std::span<const TokenLogprob> {
    if (index >= num_prompt_tokens) {
      return GetLogprobRow(logprobs, index - num_prompt_tokens, num_alternatives);
    }
    if (index == 0) return {};
    return GetLogprobRow(prompt->logprobs, index - 1, num_alternatives);
  };
  const auto get_token_id = [&](int index) {
    return get_row(index).empty() ? prompt->first_token_id : get_row(index)[0].token;
  };

  co_yield R"({"tokens":[)";
  for (int i = 0; i < num_tokens; ++i) {
    co_yield absl::StrCat(GetSeparator(i), QuoteCompletionToken(get_token_id(i)));
  }
  co_yield R"(],"token_logprobs":[)";
  for (int i = 0; i < num_tokens; ++i) {
    const auto row = get_row(i);
    co_yield absl::StrCat(GetSeparator(i), row.empty() ? "null" : FormatLogprob(row[0].logprob));
  }
  co_yield R"(],"top_logprobs":[)";
  for (int i = 0; i < num_tokens; ++i) {
    const auto row = get_row(i);
    co_yield absl::StrCat(GetSeparator(i),
                          row.empty() ? "null" : FormatCompletionAlternatives(row));
  }
  co_yield R"(],"text_offset":[)";
  for (int i = 0; i < num_tokens; ++i) {
    co_yield absl::StrCat(GetSeparator(i), text_offset);
    const auto starts_character = [](uint8_t byte) { return (byte & 0xc0) != 0x80; };
    text_offset +=
        std::ranges::count_if(GetTokenBytes(tokenizer_, get_token_id(i)), starts_character);
  }
  co_yield "]}";
}

JsonFragments LogprobsWriter::GeneratePromptLogprobs(const LogprobTable& logprobs,
                                                     int num_alternatives) const {
  co_yield "[null";
  for (int position = 0; position < logprobs.num_positions(); ++position) {
    const auto row = GetLogprobRow(logprobs, position, num_alternatives);
    // The rank of a token that is not among the alternatives is not computed.
    const auto append_entry = [&](std::string* output, int rank) {
      absl::StrAppend(output, "\"", row[rank].token, R"(":{"logprob":)",
                      FormatLogprob(row[rank].logprob), R"(,"rank":)",
                      rank == 0 ? "null" : absl::StrCat(rank), R"(,"decoded_token":)",
                      QuoteJsonText(GetTokenBytes(tokenizer_, row[rank].token)), "}");
    };
    co_yield absl::StrCat(",{", absl::StrJoin(ListDistinctEntries(row), ",", append_entry), "}");
  }
  co_yield "]";
}

std::string LogprobsWriter::FormatChatMembers(const TokenLogprob& entry) const {
  const std::string bytes = GetTokenBytes(tokenizer_, entry.token);
  const auto append_byte = [](std::string* output, uint8_t byte) {
    absl::StrAppend(output, int{byte});
  };
  return absl::StrCat(R"("token":)",
                      uses_token_ids_ ? QuoteCompletionToken(entry.token) : QuoteJsonText(bytes),
                      R"(,"logprob":)", FormatLogprob(entry.logprob), R"(,"bytes":[)",
                      absl::StrJoin(bytes, ",", append_byte), "]");
}

std::string LogprobsWriter::QuoteCompletionToken(TokenId token_id) const {
  if (uses_token_ids_) return absl::StrCat("\"token_id:", token_id, "\"");
  const std::string bytes = GetTokenBytes(tokenizer_, token_id);
  if (IsValidUtf8(bytes)) return QuoteJsonText(bytes);
  // OpenAI's notation for part of a character. U+FFFD would merge the keys of distinct tokens.
  std::string name = "bytes:";
  for (const uint8_t byte : bytes) absl::StrAppendFormat(&name, "\\x%02x", byte);
  return QuoteJsonText(name);
}

std::string LogprobsWriter::FormatCompletionAlternatives(std::span<const TokenLogprob> row) const {
  std::string members;
  std::vector<std::string> keys;
  for (const int index : ListDistinctEntries(row)) {
    std::string key = QuoteCompletionToken(row[index].token);
    // Of two tokens with the same text, the more likely one comes first.
    if (std::ranges::contains(keys, key)) continue;
    absl::StrAppend(&members, GetSeparator(keys.size()), key, ":",
                    FormatLogprob(row[index].logprob));
    keys.push_back(std::move(key));
  }
  return absl::StrCat("{", members, "}");
}

}  // namespace caravan
