#pragma once

#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"

namespace caravan {

// Makes every numeric flag of `app` accept only finite decimal numbers, and every Boolean flag only
// true, false and their synonyms. CLI11 alone reads 0100 as octal, saturates on overflow and
// accepts NaN. Call it after all flags have been added.
void AddStrictValueParsing(CLI::App& app);

// Throws a CLI::ValidationError that starts with `source_name`, unless `status` is OK.
void ThrowIfError(const std::string& source_name, const absl::Status& status);

// Converts a size with a unit, such as 1.5GiB, to a number of bytes.
CLI::Validator MakeByteSizeTransform();

template <typename Value>
CLI::Option* AddByteSizeFlag(CLI::App& app, const std::string& flag, Value& num_bytes,
                             const std::string& help) {
  return app.add_option(flag, num_bytes, help)
      ->type_name("SIZE")
      ->transform(MakeByteSizeTransform());
}

// Adds a case-insensitive flag that sets `target` to one of `choices`. The help shows the current
// value of `target` as the default.
template <typename Value>
void AddChoiceFlag(CLI::App& app, const std::string& flag, Value& target,
                   const std::vector<std::pair<std::string, Value>>& choices,
                   const std::string& help) {
  std::vector<std::string> names;
  std::string default_name;
  for (const auto& [name, value] : choices) {
    names.push_back(name);
    if (value == target) default_name = name;
  }
  const auto set_target = [&target, choices](const std::string& argument) {
    for (const auto& [name, value] : choices) {
      if (name == argument) target = value;
    }
  };
  app.add_option_function<std::string>(flag, set_target, help)
      ->transform(CLI::IsMember(names, CLI::ignore_case))
      ->default_str(default_name);
}

}  // namespace caravan
