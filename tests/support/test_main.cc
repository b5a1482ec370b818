// Google Test's main, plus --label=NAME and --exclude-label=NAME, which are repeatable and combine
// with --gtest_filter. It fails if no test is selected.

#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "gmock/gmock.h"
#include "tests/support/labels.h"

namespace caravan {
namespace {

absl::StatusOr<LabelFilter> ParseLabelFlags(std::span<char* const> arguments) {
  LabelFilter filter;
  for (absl::string_view argument : arguments) {
    if (absl::ConsumePrefix(&argument, "--label=")) {
      filter.included.emplace_back(argument);
    } else if (absl::ConsumePrefix(&argument, "--exclude-label=")) {
      filter.excluded.emplace_back(argument);
    } else {
      return InvalidArgument(
          "unknown argument %s; expected --label=NAME, --exclude-label=NAME or a --gtest flag",
          argument);
    }
  }
  return filter;
}

std::vector<std::string> ListTestNames() {
  const testing::UnitTest& unit_test = *testing::UnitTest::GetInstance();
  std::vector<std::string> names;
  for (int suite_index = 0; suite_index < unit_test.total_test_suite_count(); ++suite_index) {
    const testing::TestSuite& suite = *unit_test.GetTestSuite(suite_index);
    for (int test_index = 0; test_index < suite.total_test_count(); ++test_index) {
      names.push_back(absl::StrCat(suite.name(), ".", suite.GetTestInfo(test_index)->name()));
    }
  }
  return names;
}

// Appends the tests that the flags do not select to the negative patterns of --gtest_filter.
absl::Status ApplyLabelFlags(std::span<char* const> arguments) {
  ASSIGN_OR_RETURN(const LabelFilter filter, ParseLabelFlags(arguments));
  ASSIGN_OR_RETURN(const std::vector<std::string> unselected_tests,
                   FindUnselectedTests(ListTestNames(), GetLabelDeclarations(), filter));
  std::string patterns = GTEST_FLAG_GET(filter);
  for (const std::string& name : unselected_tests) {
    absl::StrAppend(&patterns, patterns.contains('-') ? ":" : "-", name);
  }
  GTEST_FLAG_SET(filter, patterns);
  return absl::OkStatus();
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  // This removes Google Test's flags and instantiates the parameterized tests.
  testing::InitGoogleMock(&argc, argv);
  if (const absl::Status status = caravan::ApplyLabelFlags({argv + 1, argv + argc}); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  const int exit_code = RUN_ALL_TESTS();
  if (testing::UnitTest::GetInstance()->test_to_run_count() > 0) return exit_code;
  std::cerr << "the labels and --gtest_filter select no test\n";
  return 1;
}
