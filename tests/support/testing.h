#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace caravan {

inline absl::Status GetStatus(const absl::Status& status) { return status; }

template <typename T>
absl::Status GetStatus(const absl::StatusOr<T>& result) {
  return result.status();
}

#define ASSERT_OK(expression) ASSERT_EQ(GetStatus(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(GetStatus(expression), absl::OkStatus())

inline testing::Matcher<absl::Status> HasError(absl::StatusCode code, const std::string& text) {
  const auto get_message = [](const absl::Status& status) { return std::string(status.message()); };
  return testing::AllOf(testing::Property("code", &absl::Status::code, code),
                        testing::ResultOf("message", get_message, testing::HasSubstr(text)));
}

// Expects an error with the absl::StatusCode `code`, whose message contains `text`.
#define EXPECT_ERROR(expression, code, text) \
  EXPECT_THAT(GetStatus(expression), HasError(absl::StatusCode::code, text))

// Packaged tests locate their files through environment variables.
std::string GetEnv(const char* variable, const std::string& default_value);

// Sets an environment variable for this object's lifetime.
class ScopedEnv {
 public:
  ScopedEnv(std::string variable, const std::string& value);
  ScopedEnv(const ScopedEnv&) = delete;
  ScopedEnv& operator=(const ScopedEnv&) = delete;
  ~ScopedEnv();

 private:
  const std::string variable_;
  std::optional<std::string> previous_value_;
};

// Returns the path of a file or directory under tests/data.
std::filesystem::path GetTestDataPath(const std::string& name);

// A new empty directory, which the destructor removes.
class TempDirectory {
 public:
  TempDirectory();
  TempDirectory(const TempDirectory&) = delete;
  TempDirectory& operator=(const TempDirectory&) = delete;
  ~TempDirectory();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace caravan
