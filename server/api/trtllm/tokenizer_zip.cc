#include "server/api/trtllm/tokenizer_zip.h"

#include <zip.h>

#include <memory>
#include <tuple>
#include <utility>

#include "base/sha256.h"
#include "base/status.h"

namespace caravan {
namespace {

using ZipSourcePtr = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipArchivePtr = std::unique_ptr<zip_t, decltype(&zip_discard)>;

absl::Status MakeZipError(absl::string_view cause) {
  return absl::InternalError(absl::StrCat("cannot zip the tokenizer: ", cause));
}

// `contents` must be valid until the archive is closed.
absl::Status AddFileToArchive(const std::string& name, const std::string& contents,
                              zip_t* archive) {
  zip_source_t* const source =
      zip_source_buffer(archive, contents.data(), contents.size(), /*freep=*/0);
  const int64_t index = source == nullptr ? -1 : zip_file_add(archive, name.c_str(), source, 0);
  if (index < 0) zip_source_free(source);
  // A fixed date gives every worker of a fleet the same digest.
  constexpr uint16_t kDosDate1980 = 1 << 5 | 1;
  if (index >= 0 && zip_file_set_dostime(archive, index, /*dtime=*/0, kDosDate1980, 0) == 0) {
    return absl::OkStatus();
  }
  return MakeZipError(absl::StrCat(name, ": ", zip_strerror(archive)));
}

absl::StatusOr<std::string> ReadZipSource(zip_source_t* source) {
  zip_stat_t stat;
  if (zip_source_stat(source, &stat) == 0 && zip_source_open(source) == 0) {
    std::string bytes(stat.size, '\0');
    if (zip_source_read(source, bytes.data(), bytes.size()) == std::ssize(bytes)) return bytes;
  }
  return MakeZipError(zip_error_strerror(zip_source_error(source)));
}

}  // namespace

absl::StatusOr<TokenizerZip> CreateTokenizerZip(const TokenizerFiles& files) {
  const ZipSourcePtr buffer(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  ZipArchivePtr archive(zip_open_from_source(buffer.get(), ZIP_TRUNCATE, nullptr), zip_discard);
  if (archive == nullptr) return MakeZipError("out of memory");
  zip_source_keep(buffer.get());  // `archive` also releases a reference to `buffer`.

  for (const auto& [name, contents] : files) {
    RETURN_IF_ERROR(AddFileToArchive(name, contents, archive.get()));
  }
  if (zip_close(archive.get()) != 0) return MakeZipError(zip_strerror(archive.get()));
  std::ignore = archive.release();  // zip_close has freed the archive.
  ASSIGN_OR_RETURN(std::string bytes, ReadZipSource(buffer.get()));
  std::string sha256_hex = ComputeSha256Hex(bytes);
  return TokenizerZip{std::move(bytes), std::move(sha256_hex)};
}

}  // namespace caravan
