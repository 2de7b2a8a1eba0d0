#include "tests/server/grammar/fixture.h"

namespace nibble::test {
namespace {

using Regexes = FormatTest;

TEST_F(Regexes, MatchTheWholeAnswer) {
  Expect(G::Of(RegexFormat{R"((yes|no), \d{2,3}?\.?)"}), {"yes, 12", "no, 123."}, {"no, 1"},
         {" yes", "no, 1234", "maybe"});
  Expect(G::Regex{"a*"}, {"", "aaa"}, {"b"});
  Expect(G::Regex{"[a-z]+", {"if", "i"}}, {"iff", "in"}, {"if", "i"});
}

TEST_F(Regexes, ClassesAndEscapes) {
  Expect(G::Regex{R"([^\W\d][\w-.]\s\x41\u00e9\u{1F600}\ud83d\ude00\/{x].)"}, {"a-\tAé😀😀/{x]漢"},
         {}, {"1", "é", "a-\tAé😀😀/{x]\n"});
  Expect(G::Regex{R"(\p{Lu}\p{L}+\P{N})"}, {"Éa漢!"}, {"éa!", "Éa1"});
}

TEST_F(Regexes, Assertions) {
  Expect(G::Regex{R"((?=.*\d)(?!.*x)\w{3})"}, {"ab1"}, {}, {"abc", "x"});
  Expect(G::Regex{R"((^a|b)+(c$|d)e?)"}, {"abc", "bde"}, {}, {"ba", "ace"});
  Expect(G::Regex{R"(.*\bcat\B.*)"}, {"cats", "a cats"}, {"scats", "cat s", "cat"});
  // Pydantic writes this for a Decimal.
  Expect(G::Regex{R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)"}, {"-1.5", ".5"}, {"", "+", "-."});
}

TEST_F(Regexes, ErrorsNameTheCause) {
  const std::pair<std::string, const char*> cases[] = {
      {"(a", "an unclosed ("},
      {"a)", "an unmatched ) at byte 1"},
      {"[a", "an unclosed ["},
      {"+", "nothing to repeat"},
      {"a**", "nothing to repeat"},
      {"[b-a]", "wrong order"},
      {"a{2,1}", "wrong order"},
      {"\\q", "unknown escape"},
      {"(a)\\1", "a backreference"},
      {"(?<=a)b", "a lookbehind"},
      {"(?i)a", "a flag"},
      {"[[:alpha:]]", "a POSIX class"},
      {"\\p{Han}", "Unicode property"},
      {"a^", "matches no text"},
      {"\xFF", "not valid UTF-8"},
      {std::string(200, '('), "nested more than 128"}};
  for (const auto& [pattern, message] : cases)
    EXPECT_THAT(Check(G::Regex{pattern}), FailsWith(message));
}

}  // namespace
}  // namespace nibble::test
