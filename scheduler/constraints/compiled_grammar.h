#pragma once

// The wrappers of xgrammar. No other file includes its headers.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/token_bitmask.h"
#include "scheduler/constraints/grammar_source.h"
#include "scheduler/constraints/resource_meter.h"

namespace xgrammar {
class CompiledGrammar;
class GrammarMatcher;
class TokenizerInfo;
}  // namespace xgrammar

namespace caravan {

struct GrammarLimits {
  absl::Duration max_compile_cpu_time = absl::Seconds(20);
  int64_t max_compile_bytes = 256 << 20;
  absl::Duration max_step_cpu_time = absl::Seconds(1);  // For one sequence in one step.
  int64_t max_matcher_bytes = 128 << 20;                // For one sequence.
};

// A model's tokens, sorted for xgrammar. Immutable.
class GrammarVocabulary {
 public:
  explicit GrammarVocabulary(const VocabularyIndex& vocabulary);
  ~GrammarVocabulary();

  const xgrammar::TokenizerInfo& tokenizer_info() const { return *tokenizer_info_; }

  // Splits `bytes` into at most `max_tokens` tokens, each the longest that matches.
  std::vector<TokenId> SplitIntoTokens(absl::string_view bytes, int max_tokens) const;

  // The bytes that a grammar matches for `token`.
  absl::string_view GetTokenBytes(TokenId token) const;

 private:
  std::unique_ptr<const xgrammar::TokenizerInfo> tokenizer_info_;
};

// Whether the output may end at a position.
enum class MatchState : uint8_t {
  kIncomplete,
  kComplete,
  kFinal,  // Complete, and no token may follow.
};

// The tokens that a grammar allows at one position, without EOS tokens.
struct TokenMask {
  std::vector<BitmaskWord> bitmask;
  MatchState match_state = MatchState::kIncomplete;
};

// Immutable, and therefore thread-safe.
class CompiledGrammar {
 public:
  // The result's memory stays charged to `resize_charge`, which may be null.
  static absl::StatusOr<std::shared_ptr<const CompiledGrammar>> Compile(
      const GrammarSource& source, std::shared_ptr<const GrammarVocabulary> vocabulary,
      const GrammarLimits& limits, ChargeResizer resize_charge, YieldFunction yield);

  ~CompiledGrammar();

  const GrammarVocabulary& vocabulary() const { return *vocabulary_; }
  const GrammarLimits& limits() const { return limits_; }
  const TokenMask& initial_mask() const { return initial_mask_; }
  int64_t num_bytes() const { return meter_.num_bytes(); }

 private:
  friend class GrammarMatcher;

  CompiledGrammar(std::shared_ptr<const GrammarVocabulary> vocabulary, const GrammarLimits& limits,
                  ChargeResizer resize_charge);

  ResourceMeter meter_;
  const std::shared_ptr<const GrammarVocabulary> vocabulary_;
  const GrammarLimits limits_;
  std::unique_ptr<const xgrammar::CompiledGrammar> grammar_;
  // Excludes the EOS tokens, and the special tokens that the grammar does not name.
  std::vector<BitmaskWord> usable_tokens_;
  TokenMask initial_mask_;
};

// A position in a grammar. Call every method within ResourceMeter::RunFunction.
class GrammarMatcher {
 public:
  // `grammar` must outlive the matcher.
  explicit GrammarMatcher(const CompiledGrammar& grammar);
  ~GrammarMatcher();

  // Changes nothing if it returns false.
  bool AcceptToken(TokenId token);
  void RollBackTokens(int num_tokens);

  void FillMask(TokenMask& mask);

  // Returns the bytes that every continuation starts with.
  std::string FindForcedBytes();

 private:
  const CompiledGrammar& grammar_;
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
};

}  // namespace caravan
