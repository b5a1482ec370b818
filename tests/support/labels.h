#pragma once

// Labels select the tests that also run on another device, with more shards or from a package. A
// label is declared with its test, so renaming the test cannot change where it runs:
//
//   LABELED_TEST_F(ApiTest, StreamsTokens, kEmulatedLabel) { ... }
//   LABEL_SUITE(EmulatedGpuTest, kEmulatedOnlyLabel);
//   LABEL_PARAMETER(BatchInvarianceTest, "DefaultModel", kDefaultModelLabel);
//
// A program that links caravan_test_main accepts --label=NAME and --exclude-label=NAME.

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "gtest/gtest.h"

namespace caravan {

// A distinct type, so that a misspelled label does not compile.
struct TestLabel {
  std::string_view name;
};

// Takes few enough steps to run on the emulated GPU too, with one shard or with two.
inline constexpr TestLabel kEmulatedLabel = {"emulated"};
inline constexpr TestLabel kEmulatedTwoShardsLabel = {"emulated-two-shards"};
// Runs only on the emulated GPU.
inline constexpr TestLabel kEmulatedOnlyLabel = {"emulated-only"};
// Is not repeated with two shards.
inline constexpr TestLabel kSingleShardLabel = {"single-shard"};
// Loads the default model.
inline constexpr TestLabel kDefaultModelLabel = {"default-model"};
// Cannot run from a package.
inline constexpr TestLabel kNeedsBuildDirectoryLabel = {"needs-build-directory"};
// Covers every kernel code path in few launches, since compute-sanitizer is 100 times slower.
inline constexpr TestLabel kComputeSanitizerLabel = {"compute-sanitizer"};
// Runs several shards in one process, for ThreadSanitizer.
inline constexpr TestLabel kShardedLabel = {"sharded"};
// The minimal check that a program works on its device.
inline constexpr TestLabel kSmokeLabel = {"smoke"};

// Assigns labels to the tests of `suite`. Names omit the prefix and suffix that
// INSTANTIATE_TEST_SUITE_P adds.
struct LabelDeclaration {
  std::string_view suite;
  std::string_view test;       // Empty matches every test.
  std::string_view parameter;  // Empty matches every parameter.
  std::vector<TestLabel> labels;
};

// Returns true, so that a call can initialize a global.
bool RegisterLabels(LabelDeclaration declaration);
const std::vector<LabelDeclaration>& GetLabelDeclarations();

// Selects the tests that have any included label, or all if none is given, and no excluded label.
struct LabelFilter {
  std::vector<std::string> included;
  std::vector<std::string> excluded;
};

// `test_names` are Google Test's full names, as in "Prefix/Suite.Test/Parameter". Returns the
// names that `filter` does not select. Fails if a declaration matches no test, or if no test has a
// label that `filter` names.
absl::StatusOr<std::vector<std::string>> FindUnselectedTests(
    const std::vector<std::string>& test_names, const std::vector<LabelDeclaration>& declarations,
    const LabelFilter& filter);

}  // namespace caravan

#define CARAVAN_REGISTER_LABELS(suite, test, parameter, ...)                \
  [[maybe_unused]] static const bool CARAVAN_CONCAT(labels_, __COUNTER__) = \
      ::caravan::RegisterLabels({suite, test, parameter, {__VA_ARGS__}})

#define LABEL_SUITE(suite, ...) CARAVAN_REGISTER_LABELS(#suite, "", "", __VA_ARGS__)

// `parameter` is the string that the suite's name generator returns.
#define LABEL_PARAMETER(suite, parameter, ...) \
  CARAVAN_REGISTER_LABELS(#suite, "", parameter, __VA_ARGS__)

#define LABELED_TEST(suite, test, ...)                     \
  CARAVAN_REGISTER_LABELS(#suite, #test, "", __VA_ARGS__); \
  TEST(suite, test)

#define LABELED_TEST_F(suite, test, ...)                   \
  CARAVAN_REGISTER_LABELS(#suite, #test, "", __VA_ARGS__); \
  TEST_F(suite, test)

#define LABELED_TEST_P(suite, test, ...)                   \
  CARAVAN_REGISTER_LABELS(#suite, #test, "", __VA_ARGS__); \
  TEST_P(suite, test)
