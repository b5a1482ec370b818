// The translation of schemas, regular expressions and grammars, and xgrammar on its result.

#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "tests/fuzz/fuzz.h"
#include "tests/scheduler/constraints/grammar_fixture.h"

namespace caravan {
namespace {

// Takes a random path through the grammar, whose masks must never be empty.
void WalkGrammar(const CompiledGrammar& grammar, bool is_json, uint64_t seed) {
  const int vocab_size = GetByteVocabulary().vocab_size();
  GrammarMatcher matcher(grammar);
  TokenMask mask = grammar.initial_mask();
  std::string text;
  for (int i = 0; i < 64 && mask.match_state == MatchState::kIncomplete; ++i) {
    std::vector<TokenId> allowed_tokens;
    for (TokenId token = 0; token < vocab_size; ++token) {
      if (ContainsToken(mask.bitmask.data(), token)) allowed_tokens.push_back(token);
    }
    CheckOrAbort(!allowed_tokens.empty());
    const TokenId token = allowed_tokens[Mix64(seed + i) % allowed_tokens.size()];
    CheckOrAbort(matcher.AcceptToken(token));
    absl::StrAppend(&text, GetByteVocabulary().GetTokenBytes(token));
    matcher.FillMask(mask);
  }
  if (mask.match_state == MatchState::kIncomplete) return;
  CheckOrAbort(IsValidUtf8(text) && (!is_json || ParseJson(text).ok()));
}

// The first byte selects the kind of constraint.
void FuzzConstraint(absl::string_view input) {
  if (input.empty()) return;
  using enum Constraint::Kind;
  const Constraint::Kind kind =
      std::array{kJsonSchema, kRegex, kGrammar}[static_cast<uint8_t>(input[0]) % 3];
  const auto grammar = CompileTestConstraint({kind, std::string(input.substr(1))},
                                             {.max_compile_cpu_time = absl::Milliseconds(200)});
  if (!grammar.ok()) return CheckOrAbort(absl::IsInvalidArgument(grammar.status()));
  ResourceMeter meter(GrammarLimits().max_matcher_bytes, nullptr);
  const absl::Status status =
      meter.RunFunction([&] { WalkGrammar(**grammar, kind == kJsonSchema, input.size()); },
                        absl::Milliseconds(200), ContinueWithoutYielding);
  CheckOrAbort(status.ok() || absl::IsInvalidArgument(status));
}

// The characters 0, 1 and 2 are 0, 1 and 2 modulo 3.
std::vector<std::string> MakeConstraintSeeds() {
  return {R"(0{"type": "object", "properties": {"a": {"$ref": "#/$defs/b", "maximum": 7.5},
              "c": {"enum": [1, "d", null]}}, "required": ["a"], "additionalProperties": true,
              "$defs": {"b": {"type": "integer", "exclusiveMinimum": -20, "multipleOf": 3}}})",
          R"(0{"prefixItems": [{"pattern": "^a[b-d]+$", "maxLength": 5}, {"format": "date"}],
              "items": {"oneOf": [{"const": 1}, {"type": ["string", "null"]}]}, "maxItems": 4})",
          R"(0{"allOf": [{"minLength": 1}, {"anyOf": [{"$ref": "#"}, {"minimum": 0.25}]}]})",
          R"(1^(?:\d{2,30}|[^a-c\s]+?)\.(?<name>\u00e9|x*)$)",
          "2root ::= item (\",\" item){0,3} # A list\nitem ::= [0-9]+ | \"(\" root? \")\" | ."};
}

}  // namespace

FuzzTarget MakeConstraintTarget() { return {FuzzConstraint, MakeConstraintSeeds}; }

}  // namespace caravan
