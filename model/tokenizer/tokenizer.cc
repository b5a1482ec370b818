#include "model/tokenizer/tokenizer.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "base/status.h"
#include "base/utf8.h"
#include "model/tokenizer/pipeline.h"
#include "model/tokenizer/pipeline_builder.h"

namespace caravan {
namespace {

absl::Status CheckTextIsUtf8(absl::string_view text) {
  const size_t offset = CountValidUtf8Bytes(text);
  if (offset == text.size()) return absl::OkStatus();
  return InvalidArgument("the text is not valid UTF-8 at byte %d", offset);
}

}  // namespace

using tokenizer::Pipeline;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& model_directory) {
  ASSIGN_OR_RETURN(TokenizerFiles files, ReadTokenizerFiles(model_directory));
  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Create(std::move(files));
  if (tokenizer.ok()) return tokenizer;
  // Completes the file name at the start of the message to a path.
  return absl::Status(tokenizer.status().code(),
                      absl::StrCat((model_directory / "").string(), tokenizer.status().message()));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Create(TokenizerFiles files) {
  ASSIGN_OR_RETURN(Pipeline pipeline, tokenizer::BuildPipeline(files));
  // The freed JSON documents are several times larger than the pipeline. They consist of small
  // allocations, which glibc does not return to the OS without a trim.
  malloc_trim(0);
  return absl::WrapUnique(
      new Tokenizer(std::move(files), std::make_unique<Pipeline>(std::move(pipeline))));
}

Tokenizer::Tokenizer(TokenizerFiles files, std::unique_ptr<const Pipeline> pipeline)
    : files_(std::move(files)), pipeline_(std::move(pipeline)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<TokenId>> Tokenizer::Encode(absl::string_view text,
                                                       bool add_special_tokens) const {
  RETURN_IF_ERROR(CheckTextIsUtf8(text));
  const auto& [prefix_ids, suffix_ids] = pipeline_->post_processor;
  std::vector<TokenId> token_ids;
  if (add_special_tokens) token_ids = prefix_ids;
  RETURN_IF_ERROR(pipeline_->EncodeText(text, token_ids));
  if (add_special_tokens) token_ids.append_range(suffix_ids);
  return token_ids;
}

std::vector<TokenId> Tokenizer::AddSpecialTokens(std::vector<TokenId> token_ids) const {
  token_ids.insert_range(token_ids.begin(), pipeline_->post_processor.prefix_ids);
  token_ids.append_range(pipeline_->post_processor.suffix_ids);
  return token_ids;
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::EncodeWithUntrustedRanges(
    absl::string_view text, std::span<const ByteRange> untrusted_ranges,
    std::span<const TokenId> marker_ids) const {
  RETURN_IF_ERROR(CheckTextIsUtf8(text));
  std::vector<TokenId> token_ids;
  RETURN_IF_ERROR(pipeline_->EncodeGuardedText(text, {untrusted_ranges, marker_ids}, token_ids));
  return token_ids;
}

int64_t Tokenizer::EstimateEncodingBytes(absl::string_view text) {
  constexpr int64_t kBytesPerTextByte = 80;
  // NFC normalization can triple the size of a character that is not ASCII.
  const int64_t non_ascii_bytes =
      std::ranges::count_if(text, [](uint8_t byte) { return byte >= 0x80; });
  return kBytesPerTextByte * (std::ssize(text) + 2 * non_ascii_bytes);
}

std::string Tokenizer::Decode(std::span<const TokenId> token_ids, bool skip_special_tokens) const {
  std::vector<absl::string_view> tokens;
  tokens.reserve(token_ids.size());
  for (const TokenId token_id : token_ids) {
    const absl::string_view token = pipeline_->IdToToken(token_id, skip_special_tokens);
    if (!token.empty()) tokens.push_back(token);
  }
  return pipeline_->decoder.DecodeTokens(tokens);
}

std::string Tokenizer::DecodeTokenBytes(TokenId token_id, bool skip_special_tokens) const {
  const absl::string_view token = pipeline_->IdToToken(token_id, skip_special_tokens);
  return pipeline_->decoder.DecodeToken(token, /*is_first_token=*/false).bytes;
}

int Tokenizer::vocab_size() const { return pipeline_->vocab_size; }

std::optional<TokenId> Tokenizer::eos_token_id() const { return pipeline_->eos_token_id; }

const std::map<std::string, std::string>& Tokenizer::named_tokens() const {
  return pipeline_->named_tokens;
}

std::map<TokenId, std::string> Tokenizer::ListNonSpecialAddedTokens() const {
  std::map<TokenId, std::string> tokens;
  for (const auto& [id, token] : pipeline_->added_tokens) {
    if (!token.is_special) tokens.emplace(id, token.spec.content);
  }
  return tokens;
}

}  // namespace caravan
