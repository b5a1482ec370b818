#include "scheduler/constraints/compiled_grammar.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "scheduler/bad_words/vocabulary_index.h"
#include "xgrammar/xgrammar.h"

namespace caravan {

GrammarVocabulary::GrammarVocabulary(const VocabularyIndex& vocabulary) {
  std::vector<std::string> tokens;
  tokens.reserve(vocabulary.vocab_size());
  for (TokenId token = 0; token < vocabulary.vocab_size(); ++token) {
    tokens.emplace_back(vocabulary.GetTokenBytes(token));
  }
  // UTF-8 has no byte 0xFF, so a special token matches no literal and no character class. Text that
  // excludes a marker also excludes the marker's token, whose bytes contain it.
  for (const TokenId token : vocabulary.special_tokens()) tokens[token].insert(0, 1, '\xFF');
  // xgrammar gets no stop tokens, because they differ between the requests that share a grammar.
  tokenizer_info_ = std::make_unique<xgrammar::TokenizerInfo>(
      tokens, xgrammar::VocabType::RAW, vocabulary.vocab_size(), std::vector<int32_t>());
}

GrammarVocabulary::~GrammarVocabulary() = default;

absl::string_view GrammarVocabulary::GetTokenBytes(TokenId token) const {
  return tokenizer_info_->GetDecodedVocab()[token];
}

std::vector<TokenId> GrammarVocabulary::SplitIntoTokens(absl::string_view bytes,
                                                        int max_tokens) const {
  const auto& sorted_tokens = tokenizer_info_->GetSortedDecodedVocab();
  const auto get_bytes = [](const auto& entry) { return absl::string_view(entry.second); };
  std::vector<TokenId> tokens;
  for (absl::string_view prefix = bytes; !prefix.empty() && tokens.size() < max_tokens;) {
    // If the last token that is at most `prefix` is not a prefix of `prefix`, the longest match is
    // within their common prefix.
    auto entry = std::ranges::upper_bound(sorted_tokens, prefix, {}, get_bytes);
    if (entry == sorted_tokens.begin()) break;
    // Of equal tokens, the greatest id is taken, because byte fallback tokens have the least ids.
    const absl::string_view candidate = get_bytes(*--entry);
    const size_t num_equal_bytes = std::ranges::mismatch(prefix, candidate).in1 - prefix.begin();
    if (num_equal_bytes < candidate.size()) {
      prefix = prefix.substr(0, num_equal_bytes);
      continue;
    }
    const auto equal_tokens = std::ranges::equal_range(sorted_tokens, candidate, {}, get_bytes);
    tokens.push_back(std::ranges::max_element(equal_tokens)->first);
    bytes.remove_prefix(num_equal_bytes);
    prefix = bytes;
  }
  return tokens;
}

CompiledGrammar::CompiledGrammar(std::shared_ptr<const GrammarVocabulary> vocabulary,
                                 const GrammarLimits& limits, ChargeResizer resize_charge)
    : meter_(limits.max_compile_bytes, std::move(resize_charge)),
      vocabulary_(std::move(vocabulary)),
      limits_(limits) {}

CompiledGrammar::~CompiledGrammar() = default;

absl::StatusOr<std::shared_ptr<const CompiledGrammar>> CompiledGrammar::Compile(
    const GrammarSource& source, std::shared_ptr<const GrammarVocabulary> vocabulary,
    const GrammarLimits& limits, ChargeResizer resize_charge, YieldFunction yield) {
  std::shared_ptr<CompiledGrammar> grammar(
      new CompiledGrammar(std::move(vocabulary), limits, std::move(resize_charge)));
  const auto compile = [&] {
    const int vocab_size = source.vocabulary->vocab_size();
    std::vector<BitmaskWord>& usable_tokens = grammar->usable_tokens_;
    usable_tokens.resize(GetBitmaskWordCount(vocab_size));
    for (TokenId token = 0; token < vocab_size; ++token) InsertToken(usable_tokens.data(), token);
    for (const TokenId token : source.vocabulary->special_tokens()) {
      if (!std::ranges::contains(source.marker_tokens, token))
        EraseToken(usable_tokens.data(), token);
    }
    for (const TokenId token : source.eos_tokens) EraseToken(usable_tokens.data(), token);

    // Every mask is precomputed, so the result is immutable and its size is final.
    xgrammar::GrammarCompiler compiler(grammar->vocabulary().tokenizer_info(), /*max_threads=*/1,
                                       /*cache_enabled=*/false);
    grammar->grammar_ =
        std::make_unique<xgrammar::CompiledGrammar>(compiler.CompileGrammar(source.ebnf));
    GrammarMatcher(*grammar).FillMask(grammar->initial_mask_);
  };
  RETURN_IF_ERROR(grammar->meter_.RunFunction(compile, limits.max_compile_cpu_time, yield));
  grammar->meter_.TrimCharge();
  return grammar;
}

GrammarMatcher::GrammarMatcher(const CompiledGrammar& grammar)
    : grammar_(grammar), matcher_(std::make_unique<xgrammar::GrammarMatcher>(*grammar.grammar_)) {}

GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::AcceptToken(TokenId token) {
  return ContainsToken(grammar_.usable_tokens_.data(), token) && matcher_->AcceptToken(token);
}

void GrammarMatcher::RollBackTokens(int num_tokens) { matcher_->Rollback(num_tokens); }

void GrammarMatcher::FillMask(TokenMask& mask) {
  const std::vector<BitmaskWord>& usable_tokens = grammar_.usable_tokens_;
  int64_t num_words = std::ssize(usable_tokens);
  mask.bitmask.resize(num_words);
  DLTensor tensor = {.data = mask.bitmask.data(),
                     .device = {kDLCPU, 0},
                     .ndim = 1,
                     .dtype = xgrammar::GetBitmaskDLType(),
                     .shape = &num_words};
  matcher_->FillNextTokenBitmask(&tensor);
  BitmaskWord union_of_words = 0;
  for (int i = 0; i < num_words; ++i) union_of_words |= mask.bitmask[i] &= usable_tokens[i];
  mask.match_state = !matcher_->IsCompleted() ? MatchState::kIncomplete
                     : union_of_words != 0    ? MatchState::kComplete
                                              : MatchState::kFinal;
}

std::string GrammarMatcher::FindForcedBytes() { return matcher_->FindJumpForwardString(); }

}  // namespace caravan
