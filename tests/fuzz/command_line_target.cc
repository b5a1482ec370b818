// The parsers of flag values and of --config lines.

#include <format>
#include <string>
#include <vector>

#include "base/json.h"
#include "cli/parsing/closest_name.h"
#include "cli/parsing/config_line.h"
#include "cli/parsing/numbers.h"
#include "tests/fuzz/fuzz.h"

namespace caravan {
namespace {

// Checks that an accepted value is unchanged after being formatted and parsed again.
template <typename Value>
void CheckNumberRoundTrip(absl::StatusOr<Value> (*parse_value)(absl::string_view),
                          absl::string_view input) {
  const absl::StatusOr<Value> value = parse_value(input);
  if (value.ok()) CheckOrAbort(parse_value(std::format("{}", *value)) == value);
}

void FuzzCommandLine(absl::string_view input) {
  CheckNumberRoundTrip(ParseInt64, input);
  CheckNumberRoundTrip(ParseUint64, input);
  CheckNumberRoundTrip(ParseFiniteNumber, input);
  CheckNumberRoundTrip(ParseByteSize, input);
  CheckOrAbort(ParseByteSize(input).value_or(0) >= 0);

  const auto entry = ParseConfigLine(input);
  if (!entry.ok() || !entry->has_value()) return;
  const auto& [key, value, is_yaml] = **entry;
  CheckOrAbort(!key.empty());
  FindClosestName(key, std::vector<std::string>{"--max-seq-len", "--threads"});
  if (!value) return;
  const auto quoted_entry = ParseConfigLine("key = " + Json(*value).dump());
  CheckOrAbort(quoted_entry.ok() && quoted_entry->value().value == value);
}

std::vector<std::string> MakeCommandLineSeeds() {
  return {"0100",          "-1.5e3",
          "1.5 GiB",       "threads = 4 # a",
          "deterministic", R"(model = "a\"#")",
          "model='a'",     "max-model-len: 5"};
}

}  // namespace

FuzzTarget MakeCommandLineTarget() { return {FuzzCommandLine, MakeCommandLineSeeds}; }

}  // namespace caravan
