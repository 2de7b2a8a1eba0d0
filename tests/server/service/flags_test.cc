#include "server/app/flags.h"

#include <string>
#include <vector>

#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

TEST(Flags, Defaults) {
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseFlags({"--model", "a/b@main"}));
  EXPECT_EQ(flags.model, "a/b@main");
  EXPECT_EQ(flags.message, "");
  EXPECT_EQ(flags.backend.device, "auto");
  EXPECT_EQ(flags.backend.quantize, MatrixSource::Quantize::kNo);
  EXPECT_EQ(flags.backend.kv_cache_type, KvFormat::kBf16);
  EXPECT_FALSE(flags.backend.fp8_activations);
  EXPECT_EQ(flags.server.grpc.ToString(), "127.0.0.1:50051");
  EXPECT_EQ(flags.server.http.ToString(), "127.0.0.1:8000");
  EXPECT_TRUE(flags.server.generator.prefix_cache);
  EXPECT_FALSE(flags.server.generator.shared_prefix_cache);
  EXPECT_EQ(flags.server.generator.paced_step_tokens, 4096);
}

TEST(Flags, EachReachesItsOption) {
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseFlags({"--model=m",
                                                      "--device=cuda:1",
                                                      "--served-model-name=a",
                                                      "--served-model-name=b",
                                                      "--quantize=affine4",
                                                      "--random-weights",
                                                      "--grpc-listen=[::1]:0",
                                                      "--http-listen=localhost:81",
                                                      "--max-context=010",
                                                      "--kv-cache-tokens=1000000000",
                                                      "--gpu-memory-fraction=0.5",
                                                      "--max-running=3",
                                                      "--max-waiting=0",
                                                      "--max-batch-tokens=5",
                                                      "--threads=7",
                                                      "--threads=6",
                                                      "--no-prefix-cache",
                                                      "--log-level=error",
                                                      "--kv-cache-type=fp8",
                                                      "--activations=fp8"}));
  EXPECT_EQ(flags.backend.device, "cuda:1");
  EXPECT_EQ(flags.backend.kv_cache_type, KvFormat::kFp8);
  EXPECT_TRUE(flags.backend.fp8_activations);
  EXPECT_THAT(flags.served_names, ElementsAre("a", "b"));
  EXPECT_EQ(flags.backend.quantize, MatrixSource::Quantize::kAffine4);
  EXPECT_TRUE(flags.backend.random_weights);
  EXPECT_EQ(flags.server.grpc.ToString(), "[::1]:0");
  EXPECT_EQ(flags.server.http.ToString(), "127.0.0.1:81");
  EXPECT_EQ(flags.backend.max_context, 10);
  EXPECT_EQ(flags.backend.kv_cache_tokens, 1'000'000'000);
  EXPECT_EQ(flags.backend.gpu_memory_fraction, 0.5);
  EXPECT_EQ(flags.backend.max_running, 3);
  EXPECT_EQ(flags.server.generator.limits.max_waiting, 0);
  EXPECT_EQ(flags.backend.max_batch_tokens, 5);
  EXPECT_EQ(flags.server.generator.paced_step_tokens, 0);
  EXPECT_EQ(flags.backend.threads, 6);
  EXPECT_FALSE(flags.server.generator.prefix_cache);
  EXPECT_EQ(flags.log.level, "error");
}

TEST(Flags, AdaptersHaveANameAndAPlace) {
  ASSERT_OK_AND_ASSIGN(const Flags flags,
                       ParseFlags({"--model=m", "--lora=a=b/c=d", "--lora", "e=f"}));
  EXPECT_THAT(flags.adapters,
              ElementsAre(::testing::FieldsAre("a", "b/c=d"), ::testing::FieldsAre("e", "f")));
  for (const char* bad : {"a", "a=", "=b", "\xff=b"}) {
    EXPECT_THAT(ParseFlags({"--model=m", "--lora", bad}).status(), FailsWith("NAME=FOLDER"));
  }
}

TEST(Flags, PlacesForAdaptersComeWithAFolder) {
  EXPECT_EQ(ParseFlags({"--model=m"}).value().backend.adapter_places, 0);
  EXPECT_EQ(ParseFlags({"--model=m", "--lora-dir=."}).value().backend.adapter_places, 4);
  EXPECT_THAT(ParseFlags({"--model=m", "--lora-dir=absent"}), FailsWith("cannot read \"absent\""));
  EXPECT_THAT(ParseFlags({"--model=m", "--max-loras=2"}), FailsWith("--lora-dir"));
  EXPECT_THAT(ParseFlags({"--model=m", "--lora-dir=.", "--max-lora-rank=129"}), FailsWith("128"));
}

TEST(Flags, ADrafterIsAWordOrElseAPlace) {
  using Source = DraftOptions::Source;
  EXPECT_EQ(ParseFlags({"--model=m"}).value().backend.draft.source, Source::kAuto);
  const std::pair<std::string, Source> cases[] = {
      {"auto", Source::kAuto},     {"none", Source::kNone},    {"mtp", Source::kMtp},
      {"lookup", Source::kLookup}, {"./mtp", Source::kFolder}, {"a/b@v2", Source::kFolder}};
  for (const auto& [text, source] : cases) {
    const ScopedVariable variable("NIBBLE_DRAFT", text);
    ASSERT_OK_AND_ASSIGN(const Flags flags, ParseFlags({"--model=m", "--draft-tokens=15"}));
    EXPECT_EQ(flags.backend.draft.source, source);
    EXPECT_EQ(flags.drafter, source == Source::kFolder ? text : "");
    EXPECT_EQ(flags.backend.draft.tokens, 15);
  }
  EXPECT_THAT(ParseFlags({"--model=m", "--draft", ""}), FailsWith("--draft"));
}

TEST(Flags, AcceptanceIsForcedOnlyWithRandomWeightsAndEnoughDrafts) {
  const auto parse = [](const char* other) {
    return ParseFlags({"--model=m", "--random-weights", "--draft-acceptance=3.5", other});
  };
  EXPECT_EQ(parse("--draft-tokens=3").value().backend.draft.acceptance, 3.5);
  EXPECT_THAT(parse("--draft-tokens=2"), FailsWith("at most 3 tokens"));
  EXPECT_THAT(parse("--draft=none"), FailsWith("needs a drafter"));
  EXPECT_THAT(ParseFlags({"--model=m", "--draft-acceptance=1"}), FailsWith("--random-weights"));
}

TEST(Flags, VariablesApplyAndFlagsWin) {
  const ScopedVariable variables[] = {
      {"NIBBLE_MODEL", "m"},           {"NIBBLE_MAX_CONTEXT", "64"},
      {"NIBBLE_THREADS", "2"},         {"NIBBLE_SERVED_MODEL_NAME", "a,b"},
      {"NIBBLE_NO_PREFIX_CACHE", "1"}, {"NIBBLE_RANDOM_WEIGHTS", "false"},
      {"NIBBLE_QUANTIZE", ""}};
  ASSERT_OK_AND_ASSIGN(const Flags flags, ParseFlags({"--threads", "3"}));
  EXPECT_EQ(flags.model, "m");
  EXPECT_EQ(flags.backend.max_context, 64);
  EXPECT_EQ(flags.backend.threads, 3);
  EXPECT_THAT(flags.served_names, ElementsAre("a", "b"));
  EXPECT_FALSE(flags.server.generator.prefix_cache);
  EXPECT_FALSE(flags.backend.random_weights);
  EXPECT_EQ(flags.backend.quantize, MatrixSource::Quantize::kNo);
}

TEST(Flags, UnknownVariablesGetAWarningButThoseOfKubernetesAndTheClientDoNot) {
  const ScopedVariable variables[] = {{"NIBBLE_MAX_CONTXT", "64"},
                                      {"NIBBLE_PORT", "9000"},
                                      {"NIBBLE_MAX_CONTEXT", "64"},
                                      {"NIBBLE_API_KEY", "secret"},
                                      {"NIBBLE_ADDRESS", "host:1"},
                                      {"NIBBLE_SERVICE_HOST", "10.0.0.1"},
                                      {"NIBBLE_SERVICE_PORT", "8000"},
                                      {"NIBBLE_SERVICE_PORT_GRPC", "50051"},
                                      {"NIBBLE_CHAT_PORT", "tcp://10.0.0.1:8000"},
                                      {"NIBBLE_PORT_8000_TCP", "tcp://10.0.0.1:8000"},
                                      {"NIBBLE_PORT_8000_TCP_PORT", "8000"},
                                      {"NIBBLE_CHAT_PORT_8000_TCP_PROTO", "tcp"}};
  ASSERT_OK_AND_ASSIGN(Flags flags, ParseFlags({"--model=m"}));
  // The test's own environment may have this one.
  std::erase_if(flags.warnings, [](const std::string& warning) {
    return warning.find("NIBBLE_REQUIRE_GPU") != warning.npos;
  });
  EXPECT_THAT(flags.warnings,
              ElementsAre(HasSubstr(R"("NIBBLE_MAX_CONTXT")"), HasSubstr(R"("NIBBLE_PORT")")));
  EXPECT_EQ(flags.server.guard.api_key, "secret");
}

TEST(Flags, AnEmptyVariableDoesNotOpenTheServerToTheNetwork) {
  for (const std::string name : {"NIBBLE_API_KEY", "NIBBLE_API_KEY_FILE", "NIBBLE_TLS_CERT",
                                 "NIBBLE_TLS_KEY", "NIBBLE_TLS_CLIENT_CA"}) {
    const ScopedVariable variable(name.c_str(), "");
    for (const char* wide :
         {"--grpc-listen=0.0.0.0:0", "--http-listen=0.0.0.0:0", "--http-listen=:0"}) {
      EXPECT_THAT(ParseFlags({"--model=m", wide}), FailsWith(name + " is empty"));
      EXPECT_OK(ParseFlags({"--model=m", wide, "--api-key-file=k", "--tls-cert=c", "--tls-key=k",
                            "--tls-client-ca=a"}));
    }
    EXPECT_THAT(ParseFlags({"--model=m"}).value().warnings,
                ::testing::Contains(StartsWith(name + " is empty")));
  }
}

TEST(Flags, KeysAndClientCertificatesDoNotExcuseEachOthersEmptyVariable) {
  const std::pair<std::string, const char*> cases[] = {
      {"NIBBLE_TLS_CLIENT_CA", "--api-key-file=k"},
      {"NIBBLE_API_KEY", "--tls-client-ca=a"},
      {"NIBBLE_API_KEY_FILE", "--tls-client-ca=a"}};
  for (const auto& [name, other] : cases) {
    const ScopedVariable variable(name.c_str(), "");
    EXPECT_THAT(
        ParseFlags({"--model=m", "--tls-cert=c", "--tls-key=k", other, "--http-listen=0.0.0.0:0"}),
        FailsWith(name + " is empty"));
    EXPECT_THAT(ParseFlags({"--model=m", "--tls-cert=c", "--tls-key=k", other}).value().warnings,
                ::testing::Contains(StartsWith(name + " is empty")));
  }
}

TEST(Flags, ABadValueIsNamedWithItsFlag) {
  const std::pair<std::string, std::string> cases[] = {{"--max-context", "0"},
                                                       {"--max-context", "4k"},
                                                       {"--max-running", "3000000000"},
                                                       {"--max-waiting", "-1"},
                                                       {"--threads", "1.5"},
                                                       {"--gpu-memory-fraction", "90"},
                                                       {"--gpu-memory-fraction", "nan"},
                                                       {"--quantize", "int4"},
                                                       {"--draft-tokens", "0"},
                                                       {"--draft-tokens", "16"},
                                                       {"--draft-acceptance", "0.9"},
                                                       {"--draft-acceptance", "16.5"},
                                                       {"--draft-acceptance", "nan"},
                                                       {"--log-level", "loud"},
                                                       {"--grpc-listen", "50051"},
                                                       {"--grpc-listen", "[]:50051"},
                                                       {"--grpc-listen", "::1:50051"},
                                                       {"--http-listen", "0.0.0.0:65536"}};
  for (const auto& [flag, value] : cases) {
    EXPECT_THAT(ParseFlags({"--model=m", flag + "=" + value}),
                AllOf(FailsWith(flag), FailsWith('"' + value + '"')));
  }
  EXPECT_THAT(ParseFlags({}), FailsWith("--model"));
  EXPECT_THAT(ParseFlags({"--model=m", "--max-contxt=1"}), FailsWith("--max-contxt"));
  EXPECT_THAT(ParseFlags({"--model=m", "--served-model-name=\xff"}), FailsWith("UTF-8"));
  const ScopedVariable variable("NIBBLE_MAX_CONTEXT", "many");
  EXPECT_THAT(ParseFlags({"--model=m"}), FailsWith("NIBBLE_MAX_CONTEXT"));
}

TEST(Flags, AnOriginHasASchemeAndNoPath) {
  for (const char* origin : {"localhost:3000", "http://a/b", "https://*.a.com", "http://", "a b"}) {
    EXPECT_THAT(std::string(ParseFlags({"--model=m", "--allow-origin", origin}).status().message()),
                AllOf(StartsWith("--allow-origin"), HasSubstr(origin)));
  }
}

TEST(Flags, AnUnknownOneGetsAHintAndItsValueIsNotRepeated) {
  const auto message = [](const std::vector<std::string>& arguments) {
    return std::string(ParseFlags(arguments).status().message());
  };
  EXPECT_EQ(message({"--modle", "m"}), R"(unknown flag "--modle" (did you mean --model?))");
  EXPECT_THAT(message({"--max_context=9"}), HasSubstr("did you mean --max-context?"));
  EXPECT_THAT(message({"--served-model=a"}), HasSubstr("did you mean --served-model-name?"));
  EXPECT_EQ(message({"--frobnicate"}), R"(unknown flag "--frobnicate")");
  EXPECT_EQ(message({"--model=m", "--max_model_len", "9", "-np", "4"}),
            R"(unknown flag "--max_model_len" (use --max-context); )"
            R"(unknown flag "-np" (use --max-running))");
  EXPECT_EQ(message({"--", "--check"}), message({"stray"}));
  EXPECT_THAT(message({"-hf", "a/b"}), HasSubstr("--model ID:TAG"));
  EXPECT_THAT(message({"-hfr", "a/b"}), HasSubstr("use --model"));
  EXPECT_THAT(message({"--spec-draft-n-max", "3"}), HasSubstr("use --draft-tokens"));
  EXPECT_THAT(message({"serve", "a/b"}), HasSubstr("named with --model"));
  EXPECT_EQ(message({"--api-key", "secret"}), message({"--api-key=secret"}));
  EXPECT_THAT(message({"--api-key=secret"}),
              AllOf(HasSubstr("NIBBLE_API_KEY"), ::testing::Not(HasSubstr("secret"))));
}

TEST(Flags, ACountsMessageHasTheRangeThatWorks) {
  const std::pair<std::string, std::string> cases[] = {
      {"--threads=0", "from 1 to 4096, or left out for the default"},
      {"--threads=4097", "from 1 to 4096,"},
      {"--max-running=0", "from 1 to 4096,"},
      {"--max-batch-tokens=0", "from 1 to 262144,"},
      {"--kv-cache-tokens=5000000000", "from 1 to 1073741823,"},
      {"--max-context=1", "from 2 to the model's limit,"}};
  for (const auto& [flag, range] : cases) {
    EXPECT_THAT(ParseFlags({"--model=m", flag}), FailsWith(range));
  }
}

TEST(Flags, ABadValueShowsWhatIsInvisibleInIt) {
  EXPECT_THAT(ParseFlags({"--model=m", "--quantize=nf4\r"}), FailsWith(R"("nf4\r")"));
  EXPECT_THAT(ParseFlags({"--model=m", "--grpc-listen=80\r"}), FailsWith(R"("80\r")"));
}

TEST(Flags, HelpAndVersionNeedNoModel) {
  EXPECT_THAT(ParseFlags({"--help"}).value().message,
              AllOf(HasSubstr("--kv-cache-tokens"), HasSubstr("NIBBLE_KV_CACHE_TOKENS")));
  EXPECT_THAT(ParseFlags({"--version"}).value().message, StartsWith("nibble-server 0."));
}

}  // namespace
}  // namespace nibble::test
