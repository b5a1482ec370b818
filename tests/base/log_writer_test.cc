#include "base/log_writer.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using enum LogWriter::Priority;

constexpr std::chrono::minutes kLongFlushTimeout(1);

// A LogWriter with a capacity of 8 bytes, whose descriptor is a pipe.
class LogWriterTest : public testing::Test {
 protected:
  LogWriterTest() {
    EXPECT_EQ(pipe(descriptors_.data()), 0);
    writer_.emplace(write_descriptor(), 8,
                    [](int64_t num_lines) { return absl::StrCat("dropped ", num_lines, "\n"); });
  }

  ~LogWriterTest() override {
    CloseReadDescriptor();
    writer_.reset();
    close(write_descriptor());
  }

  LogWriter& writer() { return *writer_; }
  int write_descriptor() const { return descriptors_[1]; }

  void CloseReadDescriptor() { close(std::exchange(descriptors_[0], -1)); }

  // Makes the next write block.
  void FillPipe() {
    const std::string padding(fcntl(write_descriptor(), F_GETPIPE_SZ), '.');
    ASSERT_EQ(write(write_descriptor(), padding.data(), padding.size()), padding.size());
  }

  // Does not block.
  std::string ReadAvailableBytes() {
    int num_bytes = 0;
    EXPECT_EQ(ioctl(descriptors_[0], FIONREAD, &num_bytes), 0);
    std::string bytes(num_bytes, '\0');
    EXPECT_EQ(read(descriptors_[0], bytes.data(), num_bytes), num_bytes);
    return bytes;
  }

  // Empties a pipe that FillPipe has filled, and returns the lines written afterwards.
  std::string UnblockAndReadLines() {
    std::string text = ReadAvailableBytes();
    EXPECT_TRUE(writer().Flush(kLongFlushTimeout));
    text += ReadAvailableBytes();
    std::erase(text, '.');
    return text;
  }

 private:
  std::array<int, 2> descriptors_ = {};
  std::optional<LogWriter> writer_;
};

TEST_F(LogWriterTest, WritesALineThatExceedsTheCapacityIfTheQueueIsEmpty) {
  writer().Enqueue("more than eight bytes\n", kLow);
  ASSERT_TRUE(writer().Flush(kLongFlushTimeout));
  EXPECT_EQ(ReadAvailableBytes(), "more than eight bytes\n");
  EXPECT_EQ(writer().num_dropped_lines(), 0);
}

TEST_F(LogWriterTest, ReportsOverflowWhereItOccurredAndReservesCapacityForHighPriority) {
  FillPipe();
  for (const char* line : {"aaa\n", "bbb\n", "ccc\n", "ddd\n"}) writer().Enqueue(line, kLow);
  for (const char* line : {"EEE\n", "FFF\n", "GGG\n"}) writer().Enqueue(line, kHigh);
  EXPECT_EQ(writer().num_dropped_lines(), 3);
  EXPECT_EQ(UnblockAndReadLines(), "aaa\nbbb\ndropped 2\nEEE\nFFF\ndropped 1\n");
}

TEST_F(LogWriterTest, FlushTimesOutWhileTheDescriptorIsBlocked) {
  FillPipe();
  writer().Enqueue("AAA\n", kHigh);
  EXPECT_FALSE(writer().Flush(std::chrono::milliseconds(1)));
  EXPECT_EQ(UnblockAndReadLines(), "AAA\n");
}

TEST_F(LogWriterTest, WaitsForANonBlockingDescriptor) {
  FillPipe();
  ASSERT_EQ(fcntl(write_descriptor(), F_SETFL, O_NONBLOCK), 0);
  writer().Enqueue("AAA\n", kHigh);
  EXPECT_FALSE(writer().Flush(std::chrono::milliseconds(10)));
  EXPECT_EQ(UnblockAndReadLines(), "AAA\n");
}

TEST_F(LogWriterTest, CountsFailedWritesWithoutSigpipeAndReportsThemAfterRecovery) {
  CloseReadDescriptor();
  writer().Enqueue("aaa\n", kLow);
  writer().Enqueue("bbb\n", kLow);
  ASSERT_TRUE(writer().Flush(kLongFlushTimeout));
  EXPECT_EQ(writer().num_dropped_lines(), 2);

  // Opening this path adds a new reader to the pipe.
  const int read_descriptor =
      open(absl::StrCat("/proc/self/fd/", write_descriptor()).c_str(), O_RDONLY);
  writer().Enqueue("ccc\n", kLow);
  ASSERT_TRUE(writer().Flush(kLongFlushTimeout));
  std::array<char, 64> buffer = {};
  EXPECT_GT(read(read_descriptor, buffer.data(), buffer.size() - 1), 0);
  EXPECT_STREQ(buffer.data(), "dropped 2\nccc\n");
  close(read_descriptor);
}

}  // namespace
}  // namespace caravan
