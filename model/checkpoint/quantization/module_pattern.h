#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct pcre2_real_code_8;

namespace caravan {

// A regular expression that must match at the start of a module's name, as in Python's re.match.
class ModulePattern {
 public:
  static absl::StatusOr<ModulePattern> Compile(absl::string_view pattern);

  // Fails if the pattern backtracks excessively.
  absl::StatusOr<bool> MatchName(absl::string_view module_name) const;

 private:
  ModulePattern(std::string pattern, std::shared_ptr<pcre2_real_code_8> code)
      : pattern_(std::move(pattern)), code_(std::move(code)) {}

  std::string pattern_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace caravan
