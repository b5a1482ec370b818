#include "model/hub/hub_file.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "base/sha256.h"
#include "base/status.h"
#include "base/text.h"

namespace caravan {
namespace {

constexpr int kSha1HexLength = 40;

// True for a SHA-1 or SHA-256 digest in lowercase hexadecimal.
bool IsHexDigest(absl::string_view text) {
  return (text.size() == kSha1HexLength || text.size() == kSha256HexLength) &&
         std::ranges::all_of(text, absl::ascii_isxdigit) &&
         std::ranges::none_of(text, absl::ascii_isupper);
}

// Hashes the concatenation of `parts`.
std::string ComputeHexDigest(const EVP_MD* algorithm,
                             std::initializer_list<absl::string_view> parts) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  EVP_DigestInit(context.get(), algorithm);
  for (const absl::string_view part : parts) {
    EVP_DigestUpdate(context.get(), part.data(), part.size());
  }
  std::array<char, EVP_MAX_MD_SIZE> digest;
  unsigned digest_bytes = 0;
  EVP_DigestFinal(context.get(), reinterpret_cast<unsigned char*>(digest.data()), &digest_bytes);
  return absl::BytesToHexString({digest.data(), digest_bytes});
}

// Returns a description of the mismatch, if there is one.
std::optional<std::string> FindContentMismatch(const HubFileMetadata& file,
                                               absl::string_view bytes) {
  if (file.size_bytes && *file.size_bytes != std::ssize(bytes)) {
    return absl::StrFormat("has %d bytes instead of %d", bytes.size(), *file.size_bytes);
  }
  const std::string etag = absl::AsciiStrToLower(file.etag);
  if (IsHexDigest(etag)) {
    const bool is_sha1 = etag.size() == kSha1HexLength;
    const EVP_MD* algorithm = is_sha1 ? EVP_sha1() : EVP_sha256();
    const std::string git_header = absl::StrCat("blob ", bytes.size()) + '\0';
    if (ComputeHexDigest(algorithm, {bytes}) != etag &&
        ComputeHexDigest(algorithm, {git_header, bytes}) != etag) {
      return absl::StrFormat("does not match its %s digest %s", is_sha1 ? "SHA-1" : "SHA-256",
                             etag);
    }
  } else if (file.name.ends_with(".json")) {
    const absl::Status status = ParseJson(bytes).status();
    if (!status.ok()) return absl::StrCat("is ", status.message());
  }
  return std::nullopt;
}

}  // namespace

bool IsCommitHash(absl::string_view text) { return IsHexDigest(text); }

// A Git LFS file's metadata is in the "x-linked-" headers of the redirect to its storage host. Any
// other file's metadata is in the standard headers of the final response.
absl::StatusOr<HubFileMetadata> ParseFileMetadata(const std::string& file_name,
                                                  const HubResponse& response) {
  HubFileMetadata file{.name = file_name, .commit = response.GetHeader("x-repo-commit")};
  if (!IsCommitHash(file.commit)) {
    return InvalidArgument(
        "the response has no valid X-Repo-Commit header (found \"%s\"); check that HF_ENDPOINT is "
        "a Hugging Face hub",
        EscapeControlCharacters(file.commit));
  }

  const char* etag_header = response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag";
  file.etag = std::string(absl::StripPrefix(response.GetHeader(etag_header), "W/"));
  std::erase(file.etag, '"');
  const auto is_etag_character = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.' || c == ':';
  };
  if (file.etag.empty() || file.etag.starts_with('.') ||
      !std::ranges::all_of(file.etag, is_etag_character)) {
    return InvalidArgument("the response has no valid ETag header (found \"%s\")",
                           EscapeControlCharacters(file.etag));
  }

  // The Content-Length of a redirect is that of its own body.
  const bool uses_linked_size =
      response.is_redirect() || response.headers.contains("x-linked-size");
  int64_t size_bytes = 0;
  if (absl::SimpleAtoi(response.GetHeader(uses_linked_size ? "x-linked-size" : "content-length"),
                       &size_bytes) &&
      size_bytes >= 0) {
    file.size_bytes = size_bytes;
  }
  return file;
}

absl::Status VerifyFileContents(const HubFileMetadata& file, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<MappedFile> mapped_file, MappedFile::Open(path));
  const std::optional<std::string> mismatch = FindContentMismatch(file, mapped_file->bytes());
  if (!mismatch) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the download of ", file.name, " ", *mismatch));
}

}  // namespace caravan
