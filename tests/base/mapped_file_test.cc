#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <chrono>
#include <csignal>
#include <string>
#include <thread>

#include "base/files.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

constexpr size_t kFileBytes = 1 << 18;

char ReadLastByte(const void* data) {
  return static_cast<const volatile char*>(data)[kFileBytes - 1];
}

class MappedFileTest : public testing::Test {
 protected:
  MappedFileTest() { EXPECT_OK(WriteFile(path_, std::string(kFileBytes, 'a'))); }

  const TempDirectory directory_;
  const std::filesystem::path path_ = directory_.path() / "weights";
};

TEST_F(MappedFileTest, MapsEmptyAndNonEmptyFiles) {
  for (const std::string contents : {"", "abc"}) {
    ASSERT_OK(WriteFile(path_, contents));
    EXPECT_EQ(MappedFile::Open(path_).value()->bytes(), contents);
  }
}

TEST_F(MappedFileTest, RejectsFifoWithoutBlocking) {
  const std::filesystem::path fifo_path = directory_.path() / "fifo";
  ASSERT_EQ(mkfifo(fifo_path.c_str(), 0600), 0);
  EXPECT_ERROR(MappedFile::Open(fifo_path), kInvalidArgument, "fifo is not a regular file");
}

TEST_F(MappedFileTest, DetectsOverwriteOfEqualSize) {
  // Timestamps are too coarse to distinguish two consecutive writes.
  std::filesystem::last_write_time(path_,
                                   std::filesystem::last_write_time(path_) - std::chrono::hours(1));
  const auto file = MappedFile::Open(path_).value();
  ASSERT_OK(WriteFile(path_, std::string(kFileBytes, 'b')));
  EXPECT_ERROR(file->CheckUnmodified(), kDataLoss, "weights was modified");
}

TEST_F(MappedFileTest, AtomicReplacementDoesNotAffectMapping) {
  const auto file = MappedFile::Open(path_).value();
  ASSERT_OK(WriteFile(directory_.path() / "replacement", "b"));
  ASSERT_OK(RenameFile(directory_.path() / "replacement", path_));
  EXPECT_EQ(ReadLastByte(file->bytes().data()), 'a');
  EXPECT_OK(file->CheckUnmodified());
}

using MappedFileDeathTest = MappedFileTest;

TEST_F(MappedFileDeathTest, ReadPastTruncationExitsWithPathOnAnyThread) {
  ASSERT_OK(WriteFile(directory_.path() / "other", "b"));
  const auto other_file = MappedFile::Open(directory_.path() / "other").value();
  const auto file = MappedFile::Open(path_).value();
  std::filesystem::resize_file(path_, 1);
  EXPECT_EXIT(std::thread(ReadLastByte, file->bytes().data()).join(), testing::ExitedWithCode(1),
              "weights was truncated");
}

TEST_F(MappedFileDeathTest, UnrelatedBusErrorRemainsFatal) {
  const auto file = MappedFile::Open(path_).value();
  const File other_file = File::Open(path_, O_RDONLY).value();
  void* other_data = mmap(nullptr, kFileBytes, PROT_READ, MAP_PRIVATE, other_file.descriptor(), 0);
  std::filesystem::resize_file(path_, 1);
  const auto lacks_truncation_error = testing::Not(testing::HasSubstr("truncated"));
  EXPECT_DEATH(ReadLastByte(other_data), lacks_truncation_error);
  EXPECT_DEATH(raise(SIGBUS), lacks_truncation_error);
  munmap(other_data, kFileBytes);
}

}  // namespace
}  // namespace caravan
