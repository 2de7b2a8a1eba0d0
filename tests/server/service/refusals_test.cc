// What a bad request gets, and that no other request notices.
#include <string>
#include <vector>

#include "server/log/log.h"
#include "server/rpc/wire.h"
#include "tests/server/service/harness.h"

namespace nibble::test {
namespace {

using absl::StatusCode;
using ::testing::AllOf;
using Refusals = ServiceTest;

std::string Method(const std::string& name) { return "/nibble.v1.Inference/" + name; }

auto IsRefusal(StatusCode code, const std::string& text) {
  return AllOf(HasCode(code), FailsWith(text));
}

std::string Repeat(const std::string& text, int times) {
  std::string repeated;
  for (int i = 0; i < times; ++i) repeated += text;
  return repeated;
}

TEST_F(Refusals, NameTheFieldTheLimitAndTheValueWhileAnotherRequestRuns) {
  const std::string x = "prompt: 'x' ";
  const std::pair<std::string, std::string> cases[] = {
      {"", "exactly one of prompt, token_ids and chat must be given, but none is"},
      {x + "token_ids: 1", "exactly one of prompt, token_ids and chat must be given, but 2 are"},
      {x + "chat {}", "exactly one of prompt, token_ids and chat must be given, but 2 are"},
      {"chat {messages {role: 'user'}}", "takes no conversations: the model has no chat template"},
      {"chat {tools {} tools {parameters_json: '{}}'}}",
       "chat.tools[1].parameters_json must be a valid JSON object"},
      {"chat {tool_choice {mode: MODE_NONE name: 'f'}}", "must not have a name with MODE_NONE"},
      {x + "output_format {}",
       "exactly one of json_schema, json_object, choices and regex, but has 0"},
      {x + "output_format {json_object: true choices: 'a'}", "and regex, but has 2"},
      {x + "n: 0", "n must be from 1 to 128, but is 0"},
      {x + "n: 129", "n must be from 1 to 128, but is 129"},
      {"token_ids: [1, 272]", "token_ids must hold token ids from 0 to 271, but holds 272"},
      {"token_ids: -1", "token_ids must hold token ids from 0 to 271, but holds -1"},
      {x + "stop_token_ids: 272",
       "stop_token_ids must hold token ids from 0 to 271, but holds 272"},
      {x + "stop_token_ids: -1", "stop_token_ids must hold token ids from 0 to 271, but holds -1"},
      {x + "logit_bias {key: 272}", "logit_bias must hold token ids from 0 to 271, but holds 272"},
      {x + "logit_bias {key: -1}", "logit_bias must hold token ids from 0 to 271, but holds -1"},
      {x + "logit_bias {key: 5 value: -inf}", "logit_bias[5] must be finite, but is -inf"},
      {x + "logit_bias {key: 5 value: nan}", "logit_bias[5] must be finite, but is nan"},
      {Repeat("token_ids: 1 ", 1025) + "max_tokens: 0",
       "token_ids has 1025 tokens, but the context holds 1024"},
      {Repeat("token_ids: 1 ", 1024), "token_ids has 1024 tokens, but the context holds 1024"},
      {"prompt: '" + Repeat("x", 2000) + "'", "prompt has 2002 tokens, but the context holds 1024"},
      {"prompt: '" + Repeat("x", 300'000) + "'", "prompt has at least "},
      {x + "temperature: -0.5", "temperature must be finite and at least 0, but is -0.5"},
      {x + "temperature: inf", "temperature must be finite and at least 0, but is inf"},
      {x + "temperature: nan", "temperature must be finite and at least 0, but is nan"},
      {x + "top_k: -2", "top_k must be at least -1, but is -2"},
      {x + "top_p: 0", "top_p must be above 0 and at most 1, but is 0"},
      {x + "top_p: 1.5", "top_p must be above 0 and at most 1, but is 1.5"},
      {x + "top_p: 1.0000001", "top_p must be above 0 and at most 1, but is 1.0000001"},
      {x + "top_p: nan", "top_p must be above 0 and at most 1, but is nan"},
      {x + "min_p: -0.1", "min_p must be from 0 to 1, but is -0.1"},
      {x + "min_p: 2", "min_p must be from 0 to 1, but is 2"},
      {x + "min_p: nan", "min_p must be from 0 to 1, but is nan"},
      {x + "repetition_penalty: 0", "repetition_penalty must be finite and above 0, but is 0"},
      {x + "repetition_penalty: inf", "repetition_penalty must be finite and above 0, but is inf"},
      {x + "presence_penalty: 2.5", "presence_penalty must be from -2 to 2, but is 2.5"},
      {x + "presence_penalty: nan", "presence_penalty must be from -2 to 2, but is nan"},
      {x + "frequency_penalty: -3", "frequency_penalty must be from -2 to 2, but is -3"},
      {x + "frequency_penalty: nan", "frequency_penalty must be from -2 to 2, but is nan"},
      {x + "max_tokens: -1", "max_tokens must be at least 0, but is -1"},
      {x + "min_tokens: -1", "min_tokens must be at least 0, but is -1"},
      {x + "min_tokens: 5 max_tokens: 4", "min_tokens must be at most max_tokens, 4, but is 5"},
      {x + "stop: ['a', '']", "stop[1] must not be empty"},
      {x + Repeat("stop: 'a' ", 65), "stop may have at most 64 strings, but has 65"},
      {x + "stop: '" + Repeat("a", 1025) + "'",
       "stop[0] may have at most 1024 bytes, but has 1025"},
      {x + Repeat("stop_token_ids: 1 ", 1025),
       "stop_token_ids may have at most 1024 ids, but has 1025"},
      {x + "logprobs: true top_logprobs: 21", "top_logprobs must be from 0 to 20, but is 21"},
      {x + "logprobs: true top_logprobs: -1", "top_logprobs must be from 0 to 20, but is -1"},
      {x + "top_logprobs: 1", "top_logprobs must be 0 unless logprobs or prompt_logprobs is set"},
      {x + "request_id: '" + Repeat("a", 257) + "'",
       "request_id may have at most 256 bytes, but has 257"},
      {x + "cache_salt: '" + Repeat("a", 1025) + "'",
       "cache_salt may have at most 1024 bytes, but has 1025"},
  };
  Start();
  backend_->CloseGate();
  const v1::GenerateRequest good = Counting(0, 100, 50);
  Stream bystander(*stub_, good);
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));

  for (const auto& [fields, message] : cases) {
    EXPECT_THAT(GenerateBothWays(Request(fields)).status,
                IsRefusal(StatusCode::kInvalidArgument, message));
  }
  EXPECT_EQ(Requests("refused"), 2 * std::size(cases));

  backend_->OpenGate();
  EXPECT_EQ(bystander.Finish().token_ids(), Expected(good).token_ids());
  EXPECT_TRUE(AwaitIdle());
}

TEST_F(Refusals, ARequestThatCanNeverFitTheCacheBlocksNoOther) {
  capacity_.pages = 4;
  Start();
  EXPECT_THAT(GenerateBothWays(Counting(0, 65, 1)).status,
              IsRefusal(StatusCode::kInvalidArgument, "holds 64"));
  EXPECT_OK(Generate(Counting(0, 10, 1)).status);
}

TEST_F(Refusals, AnotherModelIsNotFound) {
  Start();
  EXPECT_THAT(
      GenerateBothWays(Request("prompt: 'x' model: 'gpt'")).status,
      IsRefusal(StatusCode::kNotFound, R"("gpt" is not served here; use "tiny" or "alias")"));
  // A status travels in a header, which has little room.
  EXPECT_THAT(Generate(Request("prompt: 'x' model: '" + Repeat("€", 50'000) + "'")).status,
              HasCode(StatusCode::kNotFound));
}

TEST(Parse, BuildsNothingOfAMessageWithTooLongAList) {
  const std::pair<const char*, const char*> cases[] = {
      {"stop: ''", "stop may have at most 64 strings, but has 600000"},
      {"chat {messages {}}", "messages may have at most 65536 items, but has 600000"},
      {"output_format {choices: ''}", "choices may have at most 65536 strings"},
      {"logit_bias {}", "logit_bias may have at most 524288 items"}};
  for (const auto& [item, refusal] : cases) {
    // Messages that follow each other merge into one.
    const grpc::Slice bytes(Repeat(Request(item).SerializeAsString(), 600'000));
    v1::GenerateRequest message;
    EXPECT_THAT(Parse(grpc::ByteBuffer(&bytes, 1), message),
                IsRefusal(StatusCode::kInvalidArgument, refusal));
    EXPECT_EQ(message.ByteSizeLong(), 0);
  }
}

TEST_F(Refusals, AnUnknownFieldIsUnimplementedAtAnyDepth) {
  Start();
  const std::string field_99 = "\x98\x06\x01";
  for (const char* name :
       {"Generate", "GenerateStream", "Tokenize", "Detokenize", "GetModelInfo"}) {
    EXPECT_THAT(CallRaw(Method(name), field_99),
                IsRefusal(StatusCode::kUnimplemented, "field number 99 of nibble.v1."));
  }
  v1::GenerateRequest nested;
  ASSERT_TRUE(nested.mutable_chat()->add_messages()->add_tool_calls()->ParseFromString(field_99));
  EXPECT_THAT(Generate(nested).status,
              IsRefusal(StatusCode::kUnimplemented, "field number 99 of nibble.v1.ToolCall"));
  EXPECT_THAT(CallRaw(Method("Generate"), "\x18\x01"),  // The prompt's number, on an integer.
              IsRefusal(StatusCode::kUnimplemented, "field number 3 of"));
  EXPECT_THAT(Generate(Request("chat {tool_choice {mode: 9}}")).status,
              IsRefusal(StatusCode::kUnimplemented, "chat.tool_choice.mode 9"));
  EXPECT_EQ(Requests("refused"), 5);
}

TEST_F(Refusals, BytesThatAreNoRequestAreInvalid) {
  Start();
  EXPECT_THAT(CallRaw(Method("Generate"), "\x1a\x7f cut short"),
              IsRefusal(StatusCode::kInvalidArgument, "nibble.v1.GenerateRequest"));
  EXPECT_THAT(CallRaw(Method("GenerateStream"), "\x1a\x01\xff"),
              IsRefusal(StatusCode::kInvalidArgument, "UTF-8"));
  EXPECT_EQ(Requests("refused"), 2);
}

TEST_F(Refusals, AMessageThatIsTooLargeIsExhausted) {
  Start();
  v1::GenerateRequest request;
  request.set_prompt(std::string(kMaxBytesBesideImages, 'x'));
  EXPECT_THAT(Generate(request).status, IsRefusal(StatusCode::kResourceExhausted, "8388608"));
  EXPECT_THAT(GenerateStream(request).status, HasCode(StatusCode::kResourceExhausted));
  request.clear_prompt();
  request.mutable_chat()->add_messages()->add_parts()->set_image(
      std::string(kMaxRequestBytes, 'x'));
  EXPECT_THAT(Generate(request).status, IsRefusal(StatusCode::kResourceExhausted, "33554432"));
  EXPECT_OK(Generate(Counting(0, 1, 1)).status);
}

TEST_F(Refusals, TokenizeAndDetokenizeCheckTheirInput) {
  Start();
  EXPECT_THAT(CallRaw(Method("Tokenize"), ""),
              IsRefusal(StatusCode::kInvalidArgument, "prompt must not be empty"));
  const auto detokenize = [&](TokenId token, int times) {
    v1::DetokenizeRequest request;
    request.mutable_token_ids()->Resize(times, token);
    return CallRaw(Method("Detokenize"), request.SerializeAsString());
  };
  EXPECT_OK(detokenize(0, 0));
  EXPECT_THAT(detokenize(272, 1), IsRefusal(StatusCode::kInvalidArgument, "271, but holds 272"));
  EXPECT_THAT(detokenize(-1, 1), IsRefusal(StatusCode::kInvalidArgument, "271, but holds -1"));
  EXPECT_THAT(detokenize(kEndOfStory, 500'000),
              IsRefusal(StatusCode::kResourceExhausted, "4194304 bytes, but spell 4500000"));
  EXPECT_EQ(Requests("refused"), 0);
}

TEST_F(Refusals, WithoutATokenizerOnlyTokenIdsWork) {
  has_tokenizer_ = false;
  Start();
  v1::GenerateRequest request = Counting(0, 5, 5);
  request.set_logprobs(true);
  const Reply reply = GenerateBothWays(request);
  EXPECT_EQ(reply.token_ids(), Expected(request).token_ids());
  EXPECT_EQ(reply.answer.text(), "");

  const auto needs_tokenizer = IsRefusal(StatusCode::kInvalidArgument, "--random-weights");
  EXPECT_THAT(Generate(Request("prompt: 'x'")).status, needs_tokenizer);
  EXPECT_THAT(Generate(Request("token_ids: 1 stop: 'x'")).status, needs_tokenizer);
  EXPECT_THAT(CallRaw(Method("Tokenize"), "\x0a\x01x"), needs_tokenizer);
  EXPECT_THAT(CallRaw(Method("Detokenize"), "\x08\x01"), needs_tokenizer);
}

TEST(ForTheLog, GivesTheCodeAndOnlyAReasonThatIsALiteral) {
  EXPECT_EQ(ForTheLog(absl::OkStatus()), "OK");
  EXPECT_EQ(ForTheLog(Invalid("no property ", "secret")), "INVALID_ARGUMENT");
  EXPECT_EQ(ForTheLog(absl::InternalError("secret")), "INTERNAL");
  const absl::Status error = LoggableError(StatusCode::kUnavailable, "it is late", ": secret");
  EXPECT_EQ(error.message(), "it is late: secret");
  EXPECT_EQ(ForTheLog(error), "UNAVAILABLE: it is late");
  EXPECT_EQ(ForTheLog(InContext("secret", error)), "UNAVAILABLE");
}

TEST(Quoted, KeepsACallersTextOnOneLineAndWhole) {
  EXPECT_EQ(Quoted("a\" outcome=ok\r\n\x1b[2J é"), R"("a\" outcome=ok\r\n\033[2J é")");
  EXPECT_EQ(Quoted("\u0085\u009b\u2028 \xff!\xc3"), R"("\302\205\302\233\342\200\250 \377!\303")");
  EXPECT_EQ(Quoted(Repeat("€", 100)), '"' + Repeat("€", 85) + "\"...");
}

}  // namespace
}  // namespace nibble::test
