#include "cli/flags/config_flag.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/flags/flag_hints.h"
#include "cli/parsing/config_line.h"

namespace caravan {
namespace {

// Returns the value that the validators of `option` produce. `option` must have no results.
absl::StatusOr<std::string> ValidateOptionValue(CLI::Option& option, const std::string& value) {
  const absl::Cleanup clear_results = [&option] { option.clear(); };
  try {
    return option.add_result(value)->reduced_results().at(0);
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

bool IsOverriddenByCommandLine(const CLI::Option& option) {
  return !option.empty() || !std::ranges::all_of(option.get_excludes(), &CLI::Option::empty);
}

class ConfigFileReader final : public CLI::ConfigTOML {
 public:
  explicit ConfigFileReader(CLI::App& app) : app_(app) {}

  // CLI11 calls this after it has parsed the command line.
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    const std::string contents(std::istreambuf_iterator<char>(input), {});
    ParsedEntries entries;
    for (const NumberedLine& line : SplitNonBlankLines(contents)) {
      if (const absl::Status status = AddLine(line, entries); !status.ok()) {
        throw CLI::ConfigError(absl::StrCat(app_.get_config_ptr()->as<std::string>(), ", line ",
                                            line.line_number, ": ", status.message()));
      }
    }
    return entries.items;
  }

 private:
  struct ParsedEntries {
    std::vector<CLI::ConfigItem> items;
    std::map<std::string, int> line_number_by_key;
  };

  CLI::Option* FindOption(const std::string& key) const {
    CLI::Option* const option = app_.get_option_no_throw("--" + key);
    return option != nullptr && option->get_configurable() ? option : nullptr;
  }

  std::string DescribeUnknownKey(const std::string& key) const {
    std::string description = absl::StrCat("unknown key \"", key, "\".");
    if (app_.get_option_no_throw("--" + key) != nullptr) return description;
    const std::optional<std::string> hint = GetUnknownFlagHint(app_, "--" + key);
    if (hint) absl::StrAppend(&description, " ", absl::StrReplaceAll(*hint, {{"--", ""}}));
    return description;
  }

  absl::Status AddLine(const NumberedLine& line, ParsedEntries& entries) const {
    ASSIGN_OR_RETURN(const std::optional<ConfigEntry> entry, ParseConfigLine(line.text));
    if (!entry) return absl::OkStatus();
    if (entry->is_yaml) {
      return InvalidArgument(
          "expected KEY = VALUE, not YAML. To convert a vLLM or TensorRT-LLM file, replace the ':' "
          "after each key with ' ='; Caravan then names the equivalent of each key that differs");
    }
    CLI::Option* const option = FindOption(entry->key);
    if (option == nullptr) return absl::InvalidArgumentError(DescribeUnknownKey(entry->key));
    const auto [iterator, is_new_key] =
        entries.line_number_by_key.emplace(entry->key, line.line_number);
    const bool is_repeatable = option->get_expected_max() > 1;
    if (!is_new_key && !is_repeatable) {
      return InvalidArgument("%s is already set on line %d", entry->key, iterator->second);
    }
    const bool is_boolean = option->get_expected_min() == 0;
    if (!is_boolean && !entry->value) return InvalidArgument("%s needs a value", entry->key);
    if (IsOverriddenByCommandLine(*option)) return absl::OkStatus();

    ASSIGN_OR_RETURN(std::string value,
                     ValidateOptionValue(*option, entry->value.value_or("true")));
    // CLI11 would count a false flag as given, and reject the flags that it excludes.
    if (is_boolean && value == "false") return absl::OkStatus();
    auto item = std::ranges::find(entries.items, entry->key, &CLI::ConfigItem::name);
    if (item == entries.items.end()) item = entries.items.insert(item, {.name = entry->key});
    item->inputs.push_back(std::move(value));
    return absl::OkStatus();
  }

  CLI::App& app_;
};

}  // namespace

void AddConfigFlag(CLI::App& app) {
  app.config_formatter(std::make_shared<ConfigFileReader>(app));
  app.set_config("--config", "", "Read flags from this file of KEY = VALUE lines")
      ->type_name("TEXT")
      ->check(CLI::ExistingFile);
}

}  // namespace caravan
