#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/chat/template/template.h"
#include "tests/server/chat_template/fixtures.h"

namespace caravan {
namespace {

std::string RepeatText(absl::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) absl::StrAppend(&result, text);
  return result;
}

absl::StatusOr<std::string> RenderWithOptions(absl::string_view source,
                                              const jinja::RenderOptions& options = {}) {
  ASSIGN_OR_RETURN(const jinja::Template compiled_template, jinja::Template::Compile(source));
  ASSIGN_OR_RETURN(const jinja::RenderedText result,
                   compiled_template.Render([](jinja::Sandbox&, jinja::Dict&) {}, options));
  return result.text;
}

TEST(JinjaTest, MatchesJinja2OnLanguageCases) {
  const OrderedJson arguments =
      MakeConversation({""}, {{"kwargs", ReadOracleCases("language_variables.json").front()}});
  const std::vector<OrderedJson> cases = ReadOracleCases("language_cases.jsonl");
  ASSERT_GT(cases.size(), 70);
  for (const OrderedJson& language_case : cases) {
    const std::string source = language_case["source"];
    const absl::StatusOr<ChatPrompt> prompt = RenderSource(source, arguments);
    EXPECT_EQ(prompt.ok() ? OrderedJson(prompt->text) : OrderedJson(), language_case["text"])
        << source << '\n'
        << prompt.status();
  }
}

TEST(JinjaTest, CompilationNamesUnsupportedConstructAndLineInUnreachableCode) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'a' %}", "the tag 'include'"},
      {"{{ a | wordwrap }}", "the filter 'wordwrap'"},
      {"{{ a | map('urlize') }}", "the filter 'urlize'"},
      {"{{ a.zfill(2) }}", "the method 'zfill'"},
      {"{{ cycler(1) }}", "the function 'cycler'"},

      {"{% for a in b recursive %}{% endfor %}", "a 'recursive' loop"},
      {R"({{ '\N{DASH}' }})", R"(the escape sequence \N)"}};
  for (const auto& [source, construct] : cases) {
    EXPECT_ERROR(jinja::Template::Compile(absl::StrCat("{% if false %}\n", source, "{% endif %}")),
                 kInvalidArgument, absl::StrCat("line 2: ", construct, " is not supported"));
  }
}

TEST(JinjaTest, ErrorsHaveLineAndCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n\n{{ 1 + }}", "line 3: expected an expression, not '}}'"},
      {"{% for a in b %}\n", "line 1: expected 'endfor', but the template ends"},
      {"{% if a %}\n{% elif a.b %}{% endif %}", "line 2: 'a' is undefined"},
      {"{% macro f() %}\n{{ 'a' + 1 }}{% endmacro %}\n{{ f() }}",
       "line 2: the operands of + cannot be str and int"},
      {"{{ [].append(1) }}", "the sandbox forbids 'append'"},
      {"{{ 'a'.split(1) }}", "the argument 'sep' of split must be str, not int"},
      {R"({{ raise_exception('a\nb') }})", R"(line 1: a\nb)"}};
  for (const auto& [source, message] : cases) {
    EXPECT_ERROR(RenderWithOptions(source), kInvalidArgument, message);
  }
  EXPECT_LT(RenderWithOptions("{{ raise_exception('a' * 9999) }}").status().message().size(), 600);
}

TEST(JinjaTest, StepBudgetBoundsLoopsAndBuiltins) {
  const jinja::RenderOptions options = {.limits = {.max_steps = 100'000}};
  const auto render_in_loop = [&](absl::string_view expression) {
    return RenderWithOptions(
        absl::StrCat("{% set s = ' ' * 9999 %}{% set r = range(999) | list %}{% for i in r %}",
                     "{% set x = ", expression, " %}{% endfor %}"),
        options);
  };
  EXPECT_OK(render_in_loop("i + 1"));
  for (const char* expression : {"s | length", "'a' in s", "s.strip()", "s.rfind('a')", "-1 in r",
                                 "s < s", "r | sum", "1 ** 999999999999"}) {
    EXPECT_ERROR(render_in_loop(expression), kInvalidArgument, "limit of 100000 steps")
        << expression;
  }
}

TEST(JinjaTest, DepthLimitPreventsStackOverflow) {
  const std::string nested_list =
      "{% set n = namespace(a=[], b=[]) %}{% for i in range(9999) %}"
      "{% set n.a = [n.a] %}{% set n.b = [n.b] %}{% endfor %}";
  for (const std::string& source :
       {std::string("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), nested_list + "{{ n.a }}",
        nested_list + "{{ n.a | tojson }}", nested_list + "{{ n.a == n.b }}",
        "{{ " + RepeatText("(", 9999) + "1 }}", "{{ " + RepeatText("not ", 9999) + "1 }}",
        "{{ " + RepeatText("-", 9999) + "1 }}", "{{ 1" + RepeatText(" + 1", 9999) + " }}",
        RepeatText("{% if a %}", 9999)}) {
    EXPECT_ERROR(RenderWithOptions(source), kInvalidArgument, "nesting depth limit");
  }
}

TEST(JinjaTest, LimitsTextMemoryAndSource) {
  const jinja::RenderOptions options = {
      .limits = {.max_memory_bytes = 1 << 20, .max_text_bytes = 1000}};
  EXPECT_OK(RenderWithOptions("{{ 'a' * 1000 }}", options));
  EXPECT_ERROR(RenderWithOptions("{{ 'a' * 1000 }}b", options), kInvalidArgument,
               "text length limit of 1000 bytes");
  EXPECT_ERROR(RenderWithOptions("{% set a = [1] * 10 ** 20 %}", options), kInvalidArgument,
               "memory limit of 1048576 bytes");
  EXPECT_ERROR(RenderWithOptions("{{ 2 ** 200 }}"), kInvalidArgument, "limit of 126 bits");
  EXPECT_ERROR(RenderWithOptions(std::string(jinja::kMaxSourceBytes + 1, 'a')), kInvalidArgument,
               "has 1048577 bytes");
}

TEST(JinjaTest, AccumulatingStringTakesLinearMemory) {
  const auto result = RenderWithOptions(
      "{% set n = namespace(s='') %}{% for i in range(10000) %}{% set n.s = n.s ~ 'abcde' + "
      "'fghij' %}"
      "{% endfor %}{{ n.s | length }}",
      {.limits = {.max_memory_bytes = 2 << 20}});
  ASSERT_OK(result);
  EXPECT_EQ(*result, "100000");
}

TEST(JinjaTest, StrftimeNowFormatsWallTime) {
  // In every time zone, this instant is in the middle of July 2031.
  const absl::Time wall_time = absl::FromCivil(absl::CivilDay(2031, 7, 15), absl::UTCTimeZone());
  EXPECT_EQ(RenderWithOptions("{{ strftime_now('%B %Y, %-m é') }}{{ strftime_now('') }}",
                              {.wall_time = wall_time})
                .value(),
            "July 2031, 7 é");
}

}  // namespace
}  // namespace caravan
