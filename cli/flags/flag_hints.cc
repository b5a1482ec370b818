#include "cli/flags/flag_hints.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/flags/foreign_flags.h"
#include "cli/parsing/closest_name.h"

namespace caravan {
namespace {

// Returns "a", "a and b" or "a, b and c". `names` must not be empty.
std::string FormatNameList(std::span<const std::string> names) {
  if (names.size() == 1) return names.front();
  return absl::StrCat(absl::StrJoin(names.first(names.size() - 1), ", "), " and ", names.back());
}

std::vector<std::string> ListLongFlags(const CLI::App& app) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  for (const CLI::App* option_group : app.get_subcommands({})) {
    flags.append_range(ListLongFlags(*option_group));
  }
  return flags;
}

// `patterns` is a name list of a ForeignFlag.
bool MatchesAnyPattern(absl::string_view patterns, const std::string& normalized_name) {
  for (absl::string_view pattern : absl::StrSplit(patterns, ' ', absl::SkipEmpty())) {
    const bool is_prefix = absl::ConsumeSuffix(&pattern, "*");
    const std::string name = NormalizeName(pattern);
    if (is_prefix ? normalized_name.starts_with(name) : normalized_name == name) return true;
  }
  return false;
}

std::optional<std::string> GetForeignFlagHint(const CLI::App& app, const std::string& flag) {
  const std::string normalized_name = NormalizeName(flag);
  for (const ForeignFlag& entry : GetForeignFlags(absl::StripPrefix(app.get_name(), "caravan "))) {
    std::vector<std::string> project_names;
    for (const auto& [project_name, patterns] : {std::pair("vLLM", entry.vllm_names),
                                                 {"TensorRT-LLM", entry.tensorrt_llm_names},
                                                 {"llama.cpp", entry.llama_cpp_names}}) {
      if (MatchesAnyPattern(patterns, normalized_name)) project_names.emplace_back(project_name);
    }
    if (project_names.empty()) continue;

    std::string hint = absl::StrCat("It is a flag of ", FormatNameList(project_names), "; ");
    const std::string equivalent_flag(entry.equivalent.substr(0, entry.equivalent.find(' ')));
    if (equivalent_flag.empty()) {
      hint += "Caravan has no equivalent.";
    } else if (app.get_option_no_throw(equivalent_flag) != nullptr) {
      absl::StrAppend(&hint, "Caravan's equivalent is ", entry.equivalent, ".");
    } else {
      return absl::StrCat(hint, app.get_name(), " has no equivalent.");
    }
    return entry.note.empty() ? hint : absl::StrCat(hint, " ", entry.note, ".");
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> FindUnknownFlag(const CLI::App& app,
                                           std::span<const std::string> arguments) {
  for (size_t i = 0; i < arguments.size() && arguments[i] != "--"; ++i) {
    const std::string& argument = arguments[i];
    const size_t name_start = argument.find_first_not_of('-');
    if (name_start == 0 || name_start > 2 || !absl::ascii_isalpha(argument[name_start])) continue;
    std::string flag = argument.substr(0, argument.find('='));
    if (const CLI::Option* option = app.get_option_no_throw(flag)) {
      if (flag == argument && option->get_expected_min() > 0) ++i;  // Skips its value.
      continue;
    }
    const bool is_short_flag_with_number = flag.size() > 2 && absl::ascii_isdigit(flag[2]) &&
                                           app.get_option_no_throw(flag.substr(0, 2)) != nullptr;
    if (!is_short_flag_with_number) return flag;
  }
  return std::nullopt;
}

std::optional<std::string> GetUnknownFlagHint(const CLI::App& app, const std::string& flag,
                                              std::span<const CLI::App* const> other_apps) {
  const std::vector<std::string> flags = ListLongFlags(app);
  const std::string normalized_flag = "--" + NormalizeName(flag);
  if (std::ranges::contains(flags, normalized_flag)) {
    return absl::StrCat("Did you mean ", normalized_flag, "?");
  }
  if (auto hint = GetForeignFlagHint(app, flag)) return hint;

  std::vector<std::string> other_names;
  for (const CLI::App* other_app : other_apps) {
    if (other_app->get_option_no_throw(flag) == nullptr) continue;
    other_names.push_back(absl::StrCat("`", other_app->get_name(), "`"));
  }
  std::vector<std::string> sentences;
  if (!other_names.empty()) {
    sentences.push_back(absl::StrCat("It is a flag of ", FormatNameList(other_names), "."));
  }
  if (const std::optional<std::string> closest_flag = FindClosestName(flag, flags)) {
    sentences.push_back(absl::StrCat("Did you mean ", *closest_flag, "?"));
  }
  if (!sentences.empty()) return absl::StrJoin(sentences, " ");

  // vLLM and llama.cpp negate a Boolean flag with this prefix.
  if (!flag.starts_with("--no-")) return std::nullopt;
  return GetForeignFlagHint(app, std::string(absl::StripPrefix(flag, "--no-")));
}

}  // namespace caravan
