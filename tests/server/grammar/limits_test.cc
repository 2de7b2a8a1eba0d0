// What a format may cost. bench/constrained.py measures the time and the memory.
#include "server/grammar/lru_cache.h"
#include "tests/server/grammar/fixture.h"

namespace nibble::test {
namespace {

using Limits = FormatTest;

// Its automaton has 2^40 states.
const char kExplosive[] = R"({"pattern": "a.{40}$"})";

std::string Listed(int count, const std::function<std::string(int)>& item) {
  std::string list = item(0);
  for (int i = 1; i < count; ++i) absl::StrAppend(&list, ", ", item(i));
  return list;
}

TEST_F(Limits, SchemasPastThemAreRefused) {
  ExpectRefusal(R"({"title": ")" + std::string(1 << 20, 'a') + "\"}", "the limit is 1048576");
  ExpectRefusal(std::string(100000, '['), "more than 128 deep");
  ExpectRefusal(R"({"anyOf": [)" + Repeated("{},", 1000) + "{}]}", "more than 4096 alternatives");
  ExpectRefusal(kExplosive, "#/pattern needs more work to compile than the limit allows");
  ExpectRefusal(R"({"minimum": 1e-500})", "more than 400 digits");
  const auto link = [](int i) {
    return absl::StrCat(R"({"minimum": 0, "$ref": "#/l/)", i + 1, "\"}");
  };
  ExpectRefusal(R"({"$ref": "#/l/0", "l": [)" + Listed(5000, link) + ", {}]}", "more than 256");
  EXPECT_THAT(Check(G::Choices{{std::string(300000, 'a')}}), FailsWith("the limit is 262144"));
}

TEST_F(Limits, WideSchemasWork) {
  const auto property = [](int i) { return absl::StrCat("\"p", i, R"(": {"type": "integer"})"); };
  ExpectSchema(R"({"properties": {)" + Listed(3000, property) + "}}", {R"({"p2999":1,"p0":2})"},
               {R"({"p3000":1})"});
  const auto option = [](int i) {
    return absl::StrCat(R"({"type": "object", "required": ["k"],
                            "properties": {"s": {"type": "string"}, "k": {"const": "k)",
                        i, "\"}}}");
  };
  ExpectSchema(R"({"anyOf": [)" + Listed(2000, option) + "]}", {R"({"s":"a","k":"k1999"})"}, {});
  ExpectSchema(R"({"oneOf": [)" + Listed(300, option) + "]}", {R"({"s":"a","k":"k299"})"}, {});
}

TEST_F(Limits, AlternativesShareTheValueThatTheyWaitFor) {
  // Each level is undecided until its end, so separate stacks would number 2^60.
  ExpectSchema(
      R"({"anyOf": [{"const": 0}, {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 1}]},
                             {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 2}]}]})",
      {Repeated("[", 60) + "0" + Repeated(",1],2]", 30)}, {});
}

TEST_F(Limits, AnAnswerThatIsTooDeepIsTheCallersError) {
  ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(G::Value{"{}"}));
  const auto matcher = constraint->NewMatcher();
  for (int depth = 0; depth < 512; ++depth) ASSERT_OK(matcher->Accept(tokens_.at("[")));
  EXPECT_TRUE(absl::IsInvalidArgument(matcher->NextMask().status()));
  EXPECT_THAT(matcher->NextMask().status(), FailsWith("more than 512 deep"));
}

TEST_F(Limits, AQuickCompileTakesOnlySmallOrCachedFormats) {
  const G large = G::Regex{"[ab]*a[ab]{13}"};
  EXPECT_OK(compiler_->Compile(G::Regex{"a"}, {.quick = true}).status());
  EXPECT_TRUE(absl::IsResourceExhausted(compiler_->Compile(large, {.quick = true}).status()));
  EXPECT_OK(compiler_->Compile(large, {.cache_salt = "ours"}).status());
  EXPECT_OK(compiler_->Compile(large, {.quick = true, .cache_salt = "ours"}).status());
  EXPECT_TRUE(absl::IsResourceExhausted(
      compiler_->Compile(large, {.quick = true, .cache_salt = "theirs"}).status()));
}

TEST_F(Limits, ACancelledCompileStops) {
  for (const bool lenient : {false, true}) {
    int asked = 0;
    const G value = G::Value{.schema = kExplosive, .lenient = lenient};
    const auto result = compiler_->Compile(value, {.cancelled = [&] { return ++asked == 3; }});
    EXPECT_TRUE(absl::IsCancelled(result.status())) << result.status();
    EXPECT_EQ(asked, 3);
  }
}

TEST(LruCache, DropsTheLeastRecentlyUsed) {
  grammar::LruCache<int> cache(25'000);
  for (const char* key : {"a", "b"}) cache.Insert(key, std::make_shared<int>(1), 10'000);
  EXPECT_NE(cache.Find("a"), nullptr);
  cache.Insert("c", std::make_shared<int>(1), 10'000);
  cache.Insert("huge", std::make_shared<int>(1), 30'000);
  for (const char* key : {"a", "c"}) EXPECT_NE(cache.Find(key), nullptr) << key;
  for (const char* key : {"b", "huge"}) EXPECT_EQ(cache.Find(key), nullptr) << key;
}

}  // namespace
}  // namespace nibble::test
