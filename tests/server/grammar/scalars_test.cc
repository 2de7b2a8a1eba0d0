// Strings and numbers under a schema.
#include "tests/server/grammar/fixture.h"

namespace nibble::test {
namespace {

using Strings = FormatTest;
using Numbers = FormatTest;

TEST_F(Strings, AreStrictJsonInValidUtf8) {
  for (const char* family : {"qwen", "gemma"}) {
    UseFamily(family);
    ExpectSchema(R"({"type": "string"})",
                 {R"("")", R"("a\n\"\\\u00e9\ud83d\ude00\u0061")", "\"é漢😀\xED\x9F\xBF\""}, {},
                 {"\"\n", "\"\x01", R"("\x)", R"("\ud83d")", R"("\ude)", "\"\xED\xA0", "\"\xC0",
                  "\"\xE0\x80", "\"\xF4\x90", "\"\xE6\"", "\"<s>", "\"</s>"});
  }
}

TEST_F(Strings, WithLengthsKeepTheirEscapes) {
  ExpectSchema(R"({"type": "string", "minLength": 1})",
               {R"x("import os\nprint(\"hi\")")x", R"("C:\\Users\\bob")"}, {R"("")"});
  ExpectSchema(R"({"type": "string", "minLength": 2, "maxLength": 3})",
               {"\"ab\"", "\"é漢😀\"", R"("\n\t\ud83d\ude00")"}, {},
               {"\"a\"", "\"😀\"", R"("\ud83d\ude00")", "\"abcd", "\"abc\\", "\"abc\xE6"});
  const auto quoted = [](int length) { return '"' + Repeated("é", length) + '"'; };
  ExpectSchema(R"({"minLength": 150, "maxLength": 300})", {quoted(150), quoted(300)},
               {quoted(149), quoted(301)});
}

TEST_F(Strings, APatternIsNotAnchoredAndSeesDecodedText) {
  ExpectSchema(R"({"pattern": "^[A-Z]{3}$"})", {R"("PAR")"}, {}, {R"("PA")", R"("PARI)", R"("\)"});
  ExpectSchema(R"({"pattern": "b+c"})", {R"("abbcd")", R"("\nbc")"}, {R"("ac")"});
  ExpectSchema(R"({"pattern": "^\"é\\n$"})", {R"("\"é\n")", R"("\u0022\u00E9\u000a")"}, {});
  ExpectSchema(R"({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5})", {R"("abab")"}, {},
               {R"("ab")", R"("ababa)"});
}

TEST_F(Strings, FormatsHold) {
  const auto expect = [&](const std::string& format, Texts allowed, Texts others) {
    for (const bool valid : {true, false}) {
      for (const std::string& text : valid ? allowed : others) {
        const Texts quoted = {'"' + text + '"'};
        ExpectSchema(R"({"format": ")" + format + "\"}", valid ? quoted : Texts(),
                     valid ? Texts() : quoted);
      }
    }
  };
  expect("date", {"2024-02-29", "2000-02-29", "0001-12-31"},
         {"2023-02-29", "2100-02-29", "2024-04-31", "2024-13-01", "0000-01-01"});
  expect("time", {"23:59:59Z", "00:00:00.123456789+01:30"},
         {"23:59:5925Z", "23:59:59.Z", "24:00:00Z", "23:59:59"});
  expect("date-time", {"2024-02-29T10:00:00-08:00"}, {"2024-02-29"});
  expect("duration", {"P1Y2M3DT4H5M6S", "PT1H30S", "PT0.5S", "P2W"}, {"P", "PT", "P1DT", "P1S"});
  expect("email", {"ann@example.com", "a.b+c@x-y.org"}, {"ann", "a..b@c.d", "a@-b.c", "a b@c.d"});
  expect("hostname", {"a-1.example.com"}, {"a-.com", "a_b", std::string(64, 'a')});
  expect("ipv4", {"192.168.0.255"}, {"1.2.3.256", "1.2.3", "01.2.3.4"});
  expect("ipv6",
         {"::", "::1", "1::", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"},
         {"1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8", "12345::"});
  expect("uri", {"https://u@example.com:8/a%20b?q=1#f", "urn:isbn:1", "file:///a", "http://[::1]/"},
         {"/relative", "http://a b", "http://a/%2", "http://a:b:c/", "http://é"});
  expect("uri-reference", {"", "../a?b", "//host", "a:b"}, {"a b", "1:b"});
  expect("iri", {"https://é.example/漢"}, {"漢"});
  expect("uri-template", {"/a/{id}{?x,y*}"}, {"/a/{id"});
  expect("uuid", {"123E4567-e89b-12d3-a456-426614174000"}, {"123e4567"});
  expect("uuid4", {"123e4567-e89b-42d3-a456-426614174000"},
         {"123e4567-e89b-12d3-a456-426614174000"});
  expect("json-pointer", {"", "/a~1b/0"}, {"a", "/~2"});
  expect("regex", {R"(^(a|[b-d_]+)*\\d{2,3}$)"}, {"(a", "*a", "[z-a]", "a{3,2}"});
  expect("regex", {R"((?<a>b)\\k<a>\\1)", "(?<=a)b(?<!c|d)", R"(\\p{L}+[\\P{Lu}^]\\x41\\u00e9\\:)"},
         {"(?<a)", "(?<1>a)", "(?<=a)*", R"(\\p{L)", R"(\\x4)"});
  expect("a-format-of-ours", {"anything"}, {});
}

TEST_F(Numbers, BoundsHoldWithExponentsAndAnyDecimals) {
  ExpectSchema(R"({"type": "number", "minimum": 0})", {"3e-4", "3E+4", "0", "-0.0", "1.5e300"},
               {"1."}, {"-1", "-0.01", "01", "1e309", "1e-400"});
  ExpectSchema(R"({"type": "number", "minimum": 0, "maximum": 1})",
               {"1e-8", "1e-08", "0.00000025", "1.000", "25e-2", "0.01e2"},
               {"1.0000000000000000000001", "2"}, {"2e0e", "2e+", "2e1", "0.02e2"});
  ExpectSchema(R"({"exclusiveMinimum": 0.1, "exclusiveMaximum": 0.3})",
               {"0.1000000000000000000001", "0.2999999999999999999999"}, {"0.1", "0.100"},
               {"0.3", "3", "-", "0.1e"});
  ExpectSchema(R"({"minimum": -20, "maximum": -10, "exclusiveMinimum": true})", {"-10", "-1.99e1"},
               {}, {"-2", "1", "-10e1"});
  ExpectSchema(R"({"maximum": 18446744073709551617})", {"18446744073709551617"},
               {"18446744073709551618"});
}

TEST_F(Numbers, IntegersHaveNoPoint) {
  ExpectSchema(R"({"type": "integer", "exclusiveMinimum": -3, "maximum": 120.5})",
               {"-2", "0", "99", "120", "1e2"}, {}, {"-3", "121", "1.", "00", "1e3", "1e-"});
  ExpectSchema(R"({"type": "integer", "minimum": 50, "maximum": 59})", {"55", "5e1"}, {"5"},
               {"4", "0", "555"});
  ExpectSchema(R"({"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"})",
               {"100"}, {}, {"1e"});
}

TEST_F(Numbers, MultiplesAreExact) {
  ExpectSchema(R"({"multipleOf": 0.01})", {"0.07", "19.99", "-3", "1e-2", "0.001e1"}, {"0.001"},
               {"1e-3"});
  ExpectSchema(R"({"type": "integer", "multipleOf": 7, "maximum": 30, "minimum": 0})",
               {"0", "7", "14", "28"}, {"1"}, {"3", "15", "1e"});
  ExpectSchema(R"({"allOf": [{"multipleOf": 1.5}, {"multipleOf": 2}]})", {"6", "-12.0"},
               {"3", "4"});
}

TEST_F(Numbers, ListedOnesHaveTheirUsualSpellings) {
  ExpectSchema(R"({"enum": [3, 0.5, 1e-7]})", {"3", "3.0", "0.5", "1e-7", "1e-07", "0.0000001"},
               {"1"}, {"30", "2"});
  ExpectSchema(R"({"type": "integer", "enum": [1, 1.5, 10], "minimum": 2})", {"10"}, {"1"},
               {"10."});
}

}  // namespace
}  // namespace nibble::test
