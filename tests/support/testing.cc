#include "tests/support/testing.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

namespace caravan {

std::string GetEnv(const char* variable, const std::string& default_value) {
  const char* const value = std::getenv(variable);
  return value == nullptr ? default_value : value;
}

ScopedEnv::ScopedEnv(std::string variable, const std::string& value)
    : variable_(std::move(variable)) {
  if (const char* const current_value = std::getenv(variable_.c_str()))
    previous_value_ = current_value;
  setenv(variable_.c_str(), value.c_str(), /*replace=*/1);
}

ScopedEnv::~ScopedEnv() {
  if (previous_value_) {
    setenv(variable_.c_str(), previous_value_->c_str(), /*replace=*/1);
  } else {
    unsetenv(variable_.c_str());
  }
}

std::filesystem::path GetTestDataPath(const std::string& name) {
  return std::filesystem::path(GetEnv("CARAVAN_TEST_DATA", CARAVAN_TEST_DATA)) / name;
}

TempDirectory::TempDirectory() {
  // The space makes every test cover paths that need quoting.
  std::string name = std::filesystem::temp_directory_path() / "caravan test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  path_ = name;
}

TempDirectory::~TempDirectory() {
  std::error_code ignored_error;
  std::filesystem::remove_all(path_, ignored_error);
}

}  // namespace caravan
