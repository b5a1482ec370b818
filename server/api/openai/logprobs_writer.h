#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "server/api/openai/json_text.h"
#include "server/api/openai/output_buffer.h"

namespace caravan {

class Tokenizer;

// Formats log-probabilities. The writer and each argument must outlive the returned fragments.
class LogprobsWriter {
 public:
  // The log-probabilities of a prompt that precedes the output, with `echo`.
  struct EchoedPrompt {
    TokenId first_token_id;  // The first token has no log-probability.
    const LogprobTable& logprobs;
  };

  // With `uses_token_ids`, a token's name is "token_id:ID" instead of its text.
  LogprobsWriter(const Tokenizer& tokenizer, bool uses_token_ids)
      : tokenizer_(tokenizer), uses_token_ids_(uses_token_ids) {}

  // {"content":[...]}
  JsonFragments GenerateChatLogprobs(const LogprobTable& logprobs) const;

  // {"tokens":[...],"token_logprobs":[...],"top_logprobs":[...],"text_offset":[...]}. Advances
  // `text_offset` by the number of characters in the tokens.
  JsonFragments GenerateCompletionLogprobs(std::optional<EchoedPrompt> prompt,
                                           const LogprobTable& logprobs, int num_alternatives,
                                           int64_t& text_offset) const;

  // vLLM's `prompt_logprobs`: null, and then a map from token ids for each later token.
  JsonFragments GeneratePromptLogprobs(const LogprobTable& logprobs, int num_alternatives) const;

 private:
  // The members "token", "logprob" and "bytes".
  std::string FormatChatMembers(const TokenLogprob& entry) const;
  std::string QuoteCompletionToken(TokenId token_id) const;
  std::string FormatCompletionAlternatives(std::span<const TokenLogprob> row) const;

  const Tokenizer& tokenizer_;
  const bool uses_token_ids_;
};

}  // namespace caravan
