// The expected texts are those of Jinja2 3.1.6, set up as transformers does.
#include "server/jinja/template.h"

#include <gmock/gmock.h>

#include <string>

#include "server/jinja/from_json.h"
#include "tests/support/status.h"

namespace nibble::jinja {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kVariables[] = R"({
  "turns": [{"role": "user", "text": " Grüß dich "}, {"role": "bot", "text": "a</t>b"},
            {"role": "user", "text": ""}],
  "tool": {"name": "f", "limits": {"z": 1.5, "a": [true, null]}},
  "n": 7})";

absl::StatusOr<MarkedText> Render(std::string_view source, int64_t max_steps = kMaxSteps) {
  ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
  ASSIGN_OR_RETURN(const Value variables, FromCallersJson(kVariables));
  return parsed.Render(variables.dict(), max_steps);
}

void ExpectText(std::string_view source, std::string_view text) {
  SCOPED_TRACE(source);
  ASSERT_OK_AND_ASSIGN(const MarkedText rendered, Render(source));
  EXPECT_EQ(rendered.text, text);
}

void ExpectFailure(const absl::Status& status, absl::StatusCode code, const std::string& part) {
  EXPECT_EQ(status.code(), code) << status;
  EXPECT_THAT(std::string(status.message()), HasSubstr(part));
}

TEST(Jinja, Arithmetic) {
  ExpectText("{{ 7 // 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 / 2 }} {{ 2 ** 10 }}",
             "3 -4 2 3.5 1024");
  ExpectText("{{ 1.0 }} {{ 1e20 }} {{ 0.1 + 0.2 }} {{ true + 1 }}",
             "1.0 1e+20 0.30000000000000004 2");
  ExpectText("{{ 'ab' * 2 ~ n }} {{ [1] + [2] }}", "abab7 [1, 2]");
  ExpectText("{{ 1 < n <= 7 }} {{ 'a' in 'cat' }} {{ 3 not in [1] }}", "True True True");
  ExpectText("{{ 0 or 'x' }} {{ n and [] }} {{ not n }} {{ 'y' if n > 9 }}|", "x [] False |");
}

TEST(Jinja, Access) {
  ExpectText("{{ turns[-1].role }} {{ turns[1]['text'][1:-1] }} {{ turns[::-1][1].role }}",
             "user </t> bot");
  ExpectText("{{ turns[0].text[3] }}{{ turns[0].text | length }}", "ü11");
  ExpectText("{{ missing }}|{{ tool.missing is defined }}|{{ tool.get('x', 4) }}", "|False|4");
  ExpectText("{{ tool }}", "{'name': 'f', 'limits': {'z': 1.5, 'a': [True, None]}}");
  ExpectText("{{ tool.limits.keys() | list }} {{ (1,) }} {{ none }}", "['z', 'a'] (1,) None");
}

TEST(Jinja, Statements) {
  ExpectText(
      "{% for t in turns %}{{ loop.index0 }}{{ t.role }}{{ ',' if not loop.last }}{% endfor %}",
      "0user,1bot,2user");
  ExpectText(
      "{% for t in turns if t.role == 'user' %}{{ loop.index }}/{{ loop.length }} {% else %}no{% "
      "endfor %}",
      "1/2 2/2 ");
  ExpectText("{% for k, v in tool.limits.items() %}{{ k }}={{ v }};{% endfor %}",
             "z=1.5;a=[True, None];");
  ExpectText(
      "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif "
      "%}{{ i }}{% endfor %}",
      "023");
  ExpectText("{% set x = 1 %}{% for i in [2] %}{% set x = i %}{% endfor %}{{ x }}", "1");
  ExpectText(
      "{% set s = namespace(x=0) %}{% for i in [2, 3] %}{% set s.x = s.x + i %}{% endfor %}{{ s.x "
      "}}",
      "5");
  ExpectText("{% macro f(a, b='!') %}{{ a }}{{ f(a - 1) if a else b }}{% endmacro %}{{ f(2) }}",
             "210!");
  ExpectText("{% set block %}a{{ n }}{% endset %}{{ block | upper }}", "A7");
  ExpectText("{% for t in turns %}{{ loop.previtem.role if not loop.first }}.{% endfor %}",
             ".user.bot.");
}

TEST(Jinja, Whitespace) {
  ExpectText("a\n  {% if n %}\n  b\n  {% endif %}\nc\n", "a\n  b\nc");
  ExpectText("a \n {{- n -}} \n b {#- note -#} c", "a7bc");
  ExpectText("a\n  {%+ if n %}b{% endif +%}\nc", "a\n  b\nc");
  ExpectText("{% raw %}{{ n }}{% endraw %}", "{{ n }}");
}

TEST(Jinja, Filters) {
  ExpectText("{{ tool | tojson }}",
             "{\"name\": \"f\", \"limits\": {\"z\": 1.5, \"a\": [true, null]}}");
  ExpectText("{{ tool.limits | tojson(indent=1, sort_keys=true) }}",
             "{\n \"a\": [\n  true,\n  null\n ],\n \"z\": 1.5\n}");
  ExpectText("{{ turns[0].text | trim | tojson(ensure_ascii=true) }}", "\"Gr\\u00fc\\u00df dich\"");
  ExpectText("{{ turns | map(attribute='role') | unique | join('+') }}", "user+bot");
  ExpectText(
      "{{ turns | selectattr('role', 'equalto', 'user') | rejectattr('text') | list | length }}",
      "1");
  ExpectText(
      "{{ tool.limits | dictsort | first }} {{ [3, 1, 2] | sort(reverse=true) }} {{ [1, 2] | sum "
      "}}",
      "('a', [True, None]) [3, 2, 1] 3");
  ExpectText("{{ missing | default('d') }} {{ '' | default('e', true) }} {{ '12' | int + 1 }}",
             "d e 13");
  ExpectText(
      "{{ 'a\\nb' | indent(2) }} {{ 'hi you' | title }} {{ '<&>' | e }} {{ 'aXa' | replace('a', "
      "'b') }}",
      "a\n  b Hi You &lt;&amp;&gt; bXb");
}

TEST(Jinja, StringMethods) {
  ExpectText(
      "{{ turns[1].text.split('</t>')[-1] }} {{ ' a  b '.split() }} {{ 'a,b,c'.rsplit(',', 1) }}",
      "b ['a', 'b'] ['a,b', 'c']");
  ExpectText(
      "{{ 'xxaxx'.lstrip('x') }} {{ 'xxaxx'.rstrip('x') }} {{ turns[0].text.strip().upper() }}",
      "axx xxa GRÜSS DICH");
  ExpectText("{{ 'abc'.startswith(('x', 'ab')) }} {{ 'abc'.endswith('b') }} {{ 'abc'.find('c') }}",
             "True False 2");
  ExpectText("{{ '{} and {x}'.format(1, x='y') }} {{ '-'.join(['a', 'b']) }}", "1 and y a-b");
}

TEST(Jinja, Predicates) {
  ExpectText(
      "{{ tool is mapping }} {{ turns is iterable }} {{ 'a' is sequence }} {{ n is string }}",
      "True True True False");
  ExpectText(
      "{{ n is odd }} {{ n is divisibleby 7 }} {{ none is none }} {{ true is number }} {{ 1 is not "
      "false }}",
      "True True True True True");
}

TEST(Jinja, TheCallersBytesKeepTheirMarks) {
  ASSERT_OK_AND_ASSIGN(
      const MarkedText rendered,
      Render("<{{ ('[' ~ turns[1].text ~ ']') | upper }}>{{ turns[1].role[1:] }}"));
  EXPECT_EQ(rendered.text, "<[A</T>B]>ot");
  EXPECT_THAT(rendered.from_caller, ElementsAre(ByteRange{2, 8}, ByteRange{10, 12}));
}

TEST(Jinja, FaultsNameTheirLine) {
  using enum absl::StatusCode;
  ExpectFailure(Render("a\n{{ 1 + }}").status(), kInvalidArgument, "line 2");
  ExpectFailure(Render("{% if n %}").status(), kInvalidArgument, "endif");
  ExpectFailure(Render("\n\n{{ missing.x }}").status(), kInvalidArgument, "line 3");
  ExpectFailure(Render("{{ raise_exception('No ' ~ n) }}").status(), kFailedPrecondition, "No 7");
}

TEST(Jinja, StepsDepthAndSizeAreBounded) {
  for (const char* source : {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
                             "{{ 'a' * 1000000000 }}", "{{ range(1000000) | length }}"}) {
    EXPECT_TRUE(absl::IsResourceExhausted(Render(source).status())) << source;
  }
  ExpectFailure(Render("{% for i in range(5000) %}{{ i }}{% endfor %}", 1000).status(),
                absl::StatusCode::kResourceExhausted, "1000 steps");
  EXPECT_FALSE(Template::Parse("{{" + std::string(100'000, '(')).ok());
}

}  // namespace
}  // namespace nibble::jinja
