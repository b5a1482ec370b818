#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/status.h"
#include "model/tokenizer/tokenizer.h"

namespace caravan {

// oracle.py computes the same object with transformers.
inline Json GetOracleProperties(const Tokenizer& tokenizer) {
  const std::optional<TokenId> eos_token_id = tokenizer.eos_token_id();
  return {{"eos_token_id", eos_token_id ? Json(*eos_token_id) : Json()},
          {"vocab_size", tokenizer.vocab_size()}};
}

// Encodes input["text"], then decodes the result and input["ids"], each with and without special
// tokens. oracle.py computes the same object with transformers.
inline absl::StatusOr<Json> RunOracleCase(const Tokenizer& tokenizer, const Json& input) {
  ASSIGN_OR_RETURN(const std::vector<TokenId> encoded_ids,
                   tokenizer.Encode(input.at("text").get_ref<const std::string&>(),
                                    input.at("add_special_tokens")));
  Json texts = Json::array();
  for (const auto& token_ids : {encoded_ids, input.at("ids").get<std::vector<TokenId>>()}) {
    for (const bool skip_special_tokens : {false, true}) {
      texts.push_back(tokenizer.Decode(token_ids, skip_special_tokens));
    }
  }
  return Json{{"tokens", encoded_ids}, {"texts", texts}};
}

}  // namespace caravan
