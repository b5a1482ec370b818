#include "tests/support/labels.h"

#include <map>
#include <set>
#include <utility>

namespace caravan {
namespace {

std::vector<LabelDeclaration>& GetLabelRegistry() {
  static std::vector<LabelDeclaration> registry;
  return registry;
}

// Splits at the first `separator`. If `text` has no `separator`, the second part is empty.
std::pair<std::string_view, std::string_view> SplitOnce(std::string_view text, char separator) {
  const size_t index = text.find(separator);
  if (index == std::string_view::npos) return {text, {}};
  return {text.substr(0, index), text.substr(index + 1)};
}

bool MatchesTest(const LabelDeclaration& declaration, std::string_view test_name) {
  const auto [prefixed_suite, parameterized_test] = SplitOnce(test_name, '.');
  const std::string_view suite = prefixed_suite.substr(prefixed_suite.find('/') + 1);
  const auto [test, parameter] = SplitOnce(parameterized_test, '/');
  return declaration.suite == suite && (declaration.test.empty() || declaration.test == test) &&
         (declaration.parameter.empty() || declaration.parameter == parameter);
}

using TestsByLabel = std::map<std::string_view, std::set<std::string>>;

absl::StatusOr<TestsByLabel> GroupTestsByLabel(const std::vector<std::string>& test_names,
                                               const std::vector<LabelDeclaration>& declarations) {
  TestsByLabel tests_by_label;
  for (const LabelDeclaration& declaration : declarations) {
    bool has_match = false;
    for (const std::string& test_name : test_names) {
      if (!MatchesTest(declaration, test_name)) continue;
      has_match = true;
      for (const TestLabel label : declaration.labels) tests_by_label[label.name].insert(test_name);
    }
    if (!has_match) {
      return InvalidArgument(
          "the labels declared for suite '%s', test '%s' and parameter '%s' match no test",
          std::string(declaration.suite), std::string(declaration.test),
          std::string(declaration.parameter));
    }
  }
  return tests_by_label;
}

absl::StatusOr<std::set<std::string>> CollectLabeledTests(const TestsByLabel& tests_by_label,
                                                          const std::vector<std::string>& labels) {
  std::set<std::string> test_names;
  for (const std::string& label : labels) {
    const auto entry = tests_by_label.find(label);
    if (entry == tests_by_label.end()) return InvalidArgument("no test has the label '%s'", label);
    test_names.insert_range(entry->second);
  }
  return test_names;
}

}  // namespace

bool RegisterLabels(LabelDeclaration declaration) {
  GetLabelRegistry().push_back(std::move(declaration));
  return true;
}

const std::vector<LabelDeclaration>& GetLabelDeclarations() { return GetLabelRegistry(); }

absl::StatusOr<std::vector<std::string>> FindUnselectedTests(
    const std::vector<std::string>& test_names, const std::vector<LabelDeclaration>& declarations,
    const LabelFilter& filter) {
  ASSIGN_OR_RETURN(const TestsByLabel tests_by_label, GroupTestsByLabel(test_names, declarations));
  ASSIGN_OR_RETURN(const auto included_tests, CollectLabeledTests(tests_by_label, filter.included));
  ASSIGN_OR_RETURN(const auto excluded_tests, CollectLabeledTests(tests_by_label, filter.excluded));
  std::vector<std::string> unselected_tests = test_names;
  std::erase_if(unselected_tests, [&](const std::string& name) {
    return (filter.included.empty() || included_tests.contains(name)) &&
           !excluded_tests.contains(name);
  });
  return unselected_tests;
}

}  // namespace caravan
