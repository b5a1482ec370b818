#include "cli/flags/value_flags.h"

#include <format>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "cli/parsing/numbers.h"

namespace caravan {
namespace {

// Replaces an argument with the canonical form of its value, which CLI11 then converts exactly.
template <typename Value>
CLI::Validator MakeParsingTransform(absl::StatusOr<Value> (*parse_value)(absl::string_view)) {
  const auto rewrite_argument = [parse_value](std::string& argument) {
    const absl::StatusOr<Value> value = parse_value(argument);
    if (value.ok()) argument = std::format("{}", *value);
    return std::string(value.status().message());
  };
  return {rewrite_argument, ""};
}

absl::StatusOr<bool> ParseBoolean(absl::string_view text) {
  if (bool value = false; absl::SimpleAtob(text, &value)) return value;
  return InvalidArgument("expected true or false, not \"%s\"", text);
}

}  // namespace

void AddStrictValueParsing(CLI::App& app) {
  for (CLI::Option* const option : app.get_options()) {
    const std::string type_name = option->get_type_name();
    if (option->get_expected_min() == 0) {
      option->transform(MakeParsingTransform(ParseBoolean));
    } else if (type_name.starts_with("INT")) {
      option->transform(MakeParsingTransform(ParseInt64));
    } else if (type_name.starts_with("UINT")) {
      option->transform(MakeParsingTransform(ParseUint64));
    } else if (type_name.starts_with("FLOAT")) {
      option->transform(MakeParsingTransform(ParseFiniteNumber));
    }
  }
  for (CLI::App* const option_group : app.get_subcommands({})) AddStrictValueParsing(*option_group);
}

void ThrowIfError(const std::string& source_name, const absl::Status& status) {
  if (status.ok()) return;
  throw CLI::ValidationError(source_name, std::string(status.message()));
}

CLI::Validator MakeByteSizeTransform() { return MakeParsingTransform(ParseByteSize); }

}  // namespace caravan
