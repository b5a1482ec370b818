#include "base/files.h"

#include <fcntl.h>

#include <numeric>
#include <string>

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(FilesTest, WriteAndReadRoundTrip) {
  const TempDirectory directory;
  for (const int size : {200'001, 1 << 16, 1, 0}) {
    std::string bytes(size, 0);
    std::iota(bytes.begin(), bytes.end(), 0);
    ASSERT_OK(WriteFile(directory.path() / "file", bytes));
    EXPECT_TRUE(ReadFile(directory.path() / "file").value() == bytes) << size;
  }
}

TEST(FilesTest, ErrorsIncludePath) {
  const TempDirectory directory;
  EXPECT_TRUE(absl::IsNotFound(ReadFile(directory.path() / "missing").status()));
  EXPECT_ERROR(ReadFile(directory.path() / "missing"), kNotFound, "missing");
  EXPECT_ERROR(ReadFile(directory.path()), kFailedPrecondition, "Is a directory");
  EXPECT_ERROR(WriteFile(directory.path() / "missing/file", "text"), kNotFound, "missing/file");
}

TEST(FilesTest, ReadFileRejectsOnlyLfsPointers) {
  const TempDirectory directory;
  const std::filesystem::path path = directory.path() / "tokenizer.json";
  const std::string version_line = "version https://git-lfs.github.com/spec/v1";
  for (const char* line_ending : {"\n", "\r\n"}) {
    ASSERT_OK(WriteFile(path, version_line + line_ending + "size 5"));
    EXPECT_ERROR(ReadFile(path), kInvalidArgument, "tokenizer.json is a Git LFS pointer");
    EXPECT_ERROR(ReadFile(path), kInvalidArgument, "git lfs pull");
  }
  ASSERT_OK(WriteFile(path, version_line + std::string(1024, '.')));
  EXPECT_OK(ReadFile(path));
}

TEST(FilesTest, ListDirectoryReturnsSortedNames) {
  const TempDirectory directory;
  for (const char* name : {"b", "c", "a"}) ASSERT_OK(WriteFile(directory.path() / name, ""));
  EXPECT_THAT(ListDirectory(directory.path()).value(), testing::ElementsAre("a", "b", "c"));
  EXPECT_ERROR(ListDirectory(directory.path() / "missing"), kNotFound, "missing");
}

TEST(FilesTest, CreateDirectoriesCreatesParentsAndIsIdempotent) {
  const TempDirectory directory;
  const std::filesystem::path nested_directory = directory.path() / "parent/child";
  EXPECT_FALSE(PathExists(nested_directory));
  EXPECT_OK(CreateDirectories(nested_directory));
  EXPECT_OK(CreateDirectories(nested_directory));
  EXPECT_TRUE(PathExists(nested_directory));
}

TEST(FilesTest, RenameFileReplacesDestination) {
  const TempDirectory directory;
  const std::filesystem::path source = directory.path() / "source";
  const std::filesystem::path destination = directory.path() / "destination";
  ASSERT_OK(WriteFile(source, "new"));
  ASSERT_OK(WriteFile(destination, "old"));
  ASSERT_OK(RenameFile(source, destination));
  EXPECT_EQ(ReadFile(destination).value(), "new");
  EXPECT_ERROR(RenameFile(source, destination), kNotFound, source.string());
}

TEST(FileTest, AppendsAndTruncates) {
  const TempDirectory directory;
  const std::filesystem::path path = directory.path() / "file";
  EXPECT_ERROR(File::Open(path, O_RDONLY), kNotFound, path.string());
  File file = File::Open(path, O_WRONLY | O_CREAT | O_APPEND).value();
  ASSERT_OK(file.Write("abc"));
  ASSERT_OK(file.Write("de"));
  EXPECT_EQ(file.GetSizeBytes().value(), 5);
  ASSERT_OK(file.Truncate(0));
  ASSERT_OK(file.Write("f"));
  EXPECT_EQ(ReadFile(path).value(), "f");
}

TEST(FileTest, TryLockFailsWhileAnotherDescriptorHoldsLock) {
  const TempDirectory directory;
  const std::filesystem::path path = directory.path() / "lock";
  File second_file = File::Open(path, O_RDWR | O_CREAT).value();
  {
    File first_file = File::Open(path, O_RDWR).value();
    ASSERT_OK(first_file.Lock());
    EXPECT_FALSE(second_file.TryLock().value());
  }
  EXPECT_TRUE(second_file.TryLock().value());
}

}  // namespace
}  // namespace caravan
