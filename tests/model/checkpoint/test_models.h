#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "model/hub/hub.h"
#include "tests/support/testing.h"

namespace caravan {

// Returns a random model of the "tiny" shape, created on first use and deleted at process exit.
// All tests share the directory and must not modify it.
const std::filesystem::path& GetTinyModelDirectory();

// The checkpoints of tests/data/quantized, which tests/model/make_quantized_reference.py generates.
std::vector<std::string> ListQuantizedFixtures();
std::filesystem::path GetQuantizedFixtureDirectory(const std::string& name);

// Declares the variable `directory` as the default model's directory, and downloads the model if
// necessary. Skips the test only if the hub is unreachable or HF_HUB_OFFLINE is set; any other
// error fails the test. Use the macro in a test body or in SetUp.
// NOLINTBEGIN(bugprone-macro-parentheses): `directory` is an identifier.
#define DEFAULT_MODEL_OR_SKIP(directory)                       \
  const auto directory##_result = ResolveModel(kDefaultModel); \
  if (absl::IsUnavailable(directory##_result.status())) {      \
    GTEST_SKIP() << directory##_result.status();               \
  }                                                            \
  ASSERT_OK(directory##_result);                               \
  const std::filesystem::path& directory = *directory##_result
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace caravan
