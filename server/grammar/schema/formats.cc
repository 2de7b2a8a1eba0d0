#include "server/grammar/schema/formats.h"

#include <map>
#include <mutex>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/grammar/text/regex.h"

namespace nibble::grammar {
namespace {

using absl::StrCat;

const char kHex[] = "[0-9a-fA-F]";

// This is RFC 3339's full-date, with only the days that exist.
std::string Date() {
  const char leap[] = "(0[48]|[2468][048]|[13579][26])";
  return StrCat(R"(((?!0000)\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)",
                R"((0[13578]|1[02])-31)|(\d\d)", leap, "|", leap, "00)-02-29)");
}

// This is RFC 3339's full-time without leap seconds, which most parsers refuse.
std::string Time() {
  const char clock[] = R"(([01]\d|2[0-3]):[0-5]\d)";
  return StrCat(clock, R"(:[0-5]\d(\.\d+)?([Zz]|[-+])", clock, ")");
}

std::string Ipv4() {
  const char byte[] = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  return StrCat(byte, R"((\.)", byte, "){3}");
}

// This follows RFC 3986: "::" stands for at least one of eight groups, and an IPv4 address for two.
std::string Ipv6() {
  const std::string group = StrCat(kHex, "{1,4}");
  const std::string last_two = StrCat("(", group, ":", group, "|", Ipv4(), ")");
  std::string pattern = StrCat("((", group, ":){6}", last_two);
  for (int after = 0; after <= 7; ++after) {
    pattern += '|';
    if (after < 7) absl::StrAppend(&pattern, "((", group, ":){0,", 6 - after, "}", group, ")?");
    pattern += "::";
    if (after == 1) pattern += group;
    if (after > 1) absl::StrAppend(&pattern, "(", group, ":){", after - 2, "}", last_two);
  }
  return pattern + ")";
}

// `more` adds to the letters of a label, and `inner` is the quantifier of its inner characters.
std::string Hostname(const char* more, const char* inner) {
  const std::string edge = StrCat("[a-zA-Z0-9", more, "]");
  const std::string label = StrCat(edge, "([-a-zA-Z0-9", more, "]", inner, edge, ")?");
  return StrCat(label, R"((\.)", label, ")*");
}

std::string Email(const char* more) {
  const std::string atom = StrCat("[-a-zA-Z0-9!#$%&'*+/=?^_`{|}~", more, "]+");
  return StrCat(atom, R"((\.)", atom, ")*@", Hostname(more, "*"));
}

// This is RFC 3986's URI, or with `relative` its URI-reference. `more` adds unreserved characters.
std::string Uri(const char* more, bool relative) {
  const auto one_of = [&](const char* others) {
    return StrCat("([-a-zA-Z0-9._~!$&'()*+,;=", more, others, "]|%", kHex, "{2})");
  };
  const std::string authority =
      StrCat("//(", one_of(":"), R"(*@)?(\[)", Ipv6(), R"(\]|)", one_of(""), R"(*)(:\d*)?)");
  const std::string path = StrCat("(/", one_of(":@/"), "*)?");
  const std::string scheme = "[a-zA-Z][-a-zA-Z0-9+.]*:";
  const std::string ending = StrCat(R"((\?)", one_of(":@/?"), "*)?(#", one_of(":@/?"), "*)?");
  return StrCat("((", scheme, relative ? ")?" : ")", authority, path, "|", scheme, "(?!//)",
                one_of(":@/"), "*", relative ? StrCat("|(?!//)", one_of("@"), "*", path) : "", ")",
                ending);
}

std::string UriTemplate() {
  const std::string encoded = StrCat("%", kHex, "{2}");
  const std::string name = StrCat(R"((\w|)", encoded, ")+");
  const std::string variable = StrCat(name, R"((\.)", name, R"()*(:[1-9]\d{0,3}|\*)?)");
  return StrCat(R"(([^\x00-\x20"'%<>\\^`{|}\x7F-\x9F]|)", encoded, R"(|\{[+#./;?&]?)", variable,
                "(,", variable, R"()*\})*)");
}

std::string Uuid(const std::string& version, const std::string& variant) {
  return StrCat(kHex, "{8}-", kHex, "{4}-", version, kHex, "{3}-", variant, kHex, "{3}-", kHex,
                "{12}");
}

// Regular expressions are not a regular language, so this allows groups three deep but none in a
// lookbehind, and ranges only within the digits or one case of letters. It does not check that the
// groups and properties which a pattern names exist, or that their names differ.
std::string RegularExpression() {
  std::string range;
  for (const std::string_view ends : {"09", "az", "AZ"}) {
    for (char first = ends[0]; first <= ends[1]; ++first) {
      range += {first, '-', '[', first, '-', ends[1], ']', '|'};
    }
  }
  const std::string name = R"(<[A-Za-z_$][\w$]*>)";
  const std::string escape = StrCat(R"(\\([dDwWsSfnrtv0 -/:-@[-`{-~]|c[A-Za-z]|x)", kHex, "{2}|u",
                                    kHex, R"({4}|[pP]\{\w+(=\w+)?\}))");
  const std::string member = StrCat("(", range, R"([^-\\\]]|\\b|)", escape, ")");
  const std::string set = StrCat(R"(\[\^?(-)", member, "*|", member, R"(+)-?\])");
  std::string counts = R"(\d{1,3},?|\d,[1-9]\d{1,2})";
  for (int least = 0; least <= 9; ++least) absl::StrAppend(&counts, "|", least, ",[", least, "-9]");
  std::string pattern, lookbehind;
  for (int depth = 0; depth <= 3; ++depth) {
    const std::string group =
        depth == 0 ? "" : StrCat(R"(|\((\?([:=!]|)", name, "))?", pattern, R"(\))");
    pattern = StrCat(R"(([|^$]|\\[bB]|)", lookbehind, R"(([^|^$\\*+?()[\]{}]|\\[1-9]|\\k)", name,
                     "|", escape, "|", set, group, R"()(([*+?]|\{()", counts, R"()\})\??)?)*)");
    if (depth == 0) lookbehind = StrCat(R"(\(\?<[=!])", pattern, R"(\)|)");
  }
  return pattern;
}

// A format's automaton is built when a schema first names it.
struct Format {
  std::string pattern;
  int max_length = kUnlimited;
  std::once_flag built;
  TextSet texts;
};

std::map<std::string, Format, std::less<>>* NewFormats() {
  // These are lowercase Latin, Greek and Cyrillic letters, kana, Han characters and Hangul.
  const char letters[] = "ß-öø-ÿά-ώа-џぁ-ゖァ-ヺ一-鿕가-힣";
  const char international[] = R"(\xA0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF\u{10000}-\u{1FFFD})";
  const std::string pointer = "(/([^~/]|~[01])*)*";
  const std::string ipv4_prefix = StrCat(Ipv4(), R"((/(3[0-2]|[12]?\d))?)");
  const std::string ipv6_prefix = StrCat(Ipv6(), R"((/(12[0-8]|1[01]\d|[1-9]?\d))?)");

  auto* formats = new std::map<std::string, Format, std::less<>>;
  const auto add = [&](const std::string& name, const std::string& pattern, int most = kUnlimited) {
    (*formats)[name].pattern = pattern;
    (*formats)[name].max_length = most;
  };
  add("date", Date());
  add("time", Time());
  add("date-time", StrCat(Date(), "[Tt]", Time()));
  add("duration", R"(P(\d+W|(?!$)(\d+Y)?(\d+M)?(\d+D)?(T(?!$)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?))");
  add("email", Email(""));
  add("idn-email", Email(letters));
  add("hostname", Hostname("", "{0,61}"), 253);
  add("idn-hostname", Hostname(letters, "{0,61}"), 253);
  add("ipv4", Ipv4());
  add("ipv6", Ipv6());
  add("ipvanyaddress", StrCat(Ipv4(), "|", Ipv6()));
  for (const char* kind : {"interface", "network"}) {
    add(StrCat("ipv4", kind), ipv4_prefix);
    add(StrCat("ipv6", kind), ipv6_prefix);
    add(StrCat("ipvany", kind), StrCat(ipv4_prefix, "|", ipv6_prefix));
  }
  add("uri", Uri("", false));
  add("uri-reference", Uri("", true));
  add("iri", Uri(international, false));
  add("iri-reference", Uri(international, true));
  add("uri-template", UriTemplate());
  add("uuid", Uuid(kHex, kHex));
  for (int version = 1; version <= 8; ++version) {
    add(StrCat("uuid", version), Uuid(StrCat(version), "[89abAB]"));
  }
  add("json-pointer", pointer);
  add("relative-json-pointer", StrCat(R"((0|[1-9]\d*)(#|)", pointer, ")"));
  add("regex", RegularExpression());
  return formats;
}

}  // namespace

const TextSet* FindFormat(std::string_view name) {
  static auto* const formats = NewFormats();
  const auto found = formats->find(name);
  if (found == formats->end()) return nullptr;
  Format& format = found->second;
  std::call_once(format.built, [&] {
    format.texts = {BuiltInRegex(format.pattern), 0, format.max_length};
  });
  return &format.texts;
}

}  // namespace nibble::grammar
