#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/status.h"
#include "tests/model/tokenizer/fixtures.h"
#include "tests/server/chat_template/oracle_case.h"

namespace caravan {

inline std::string ReadTemplateFixture(const std::string& name) {
  return ReadFile(GetTestDataPath("chat_templates/" + name)).value();
}

inline std::vector<OrderedJson> ReadOracleCases(const std::string& name) {
  std::vector<OrderedJson> cases;
  const std::string lines = ReadTemplateFixture(name);
  for (const absl::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    cases.push_back(ParseOrderedJson(line).value());
  }
  return cases;
}

// The tokenizer with which oracle.py writes the fixtures.
inline const Tokenizer& GetOracleTokenizer() {
  static const std::unique_ptr<Tokenizer> kTokenizer =
      LoadFixture("llama3", Json::object(),
                  {{"tokenizer_config.json",
                    R"({"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"})"}})
          .value();
  return *kTokenizer;
}

// Returns a case for MakeTemplateInput whose roles alternate between user and assistant.
inline OrderedJson MakeConversation(const std::vector<std::string>& contents,
                                    OrderedJson other_arguments = OrderedJson::object()) {
  for (bool is_user = false; const std::string& content : contents) {
    is_user = !is_user;
    other_arguments["messages"].push_back(
        {{"role", is_user ? "user" : "assistant"}, {"content", content}});
  }
  return other_arguments;
}

inline absl::StatusOr<ChatPrompt> RenderSource(
    absl::string_view source, const OrderedJson& oracle_case = MakeConversation({"a"}),
    const Tokenizer& tokenizer = GetOracleTokenizer()) {
  return ChatTemplate::Create(tokenizer, "test.jinja", source)
      ->RenderPrompt(MakeTemplateInput(oracle_case));
}

}  // namespace caravan
