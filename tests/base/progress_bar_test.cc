#include "base/progress_bar.h"

#include <string>

#include "tests/support/log_capture.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::HasSubstr;

TEST(ProgressBarTest, LogsFinalLineWithoutEscapeSequencesIfNotTerminal) {
  const std::string output =
      CaptureLogOutput({}, [] { ProgressBar("weights", 8000, "kB", 1000).Update(2000); });
  EXPECT_THAT(output, HasSubstr("weights [######                  ]  25%  2/8 kB"));
  EXPECT_EQ(output.find_first_of("\r\033"), std::string::npos);
}

}  // namespace
}  // namespace caravan
