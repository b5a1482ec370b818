#pragma once

#include <string>
#include <vector>

#include "tests/scheduler/constraints/grammar_fixture.h"
#include "tests/support/testing.h"

namespace caravan {

inline void ExpectLanguage(const Constraint& constraint, const std::vector<std::string>& accepted,
                           const std::vector<std::string>& rejected) {
  SCOPED_TRACE(constraint.text);
  const auto grammar = CompileTestConstraint(constraint);
  ASSERT_OK(grammar);
  for (const std::string& text : accepted) EXPECT_TRUE(MatchesText(**grammar, text)) << text;
  for (const std::string& text : rejected) EXPECT_FALSE(MatchesText(**grammar, text)) << text;
}

inline void ExpectTranslationError(const Constraint& constraint, const std::string& message) {
  EXPECT_ERROR(TranslateTestConstraint(constraint), kInvalidArgument, message)
      << constraint.text.substr(0, 200);
}

}  // namespace caravan
