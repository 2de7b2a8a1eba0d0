// What a good request to the OpenAI routes gets.
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::StartsWith;

// The text at `path` in each choice of a stream, joined by the choice's index.
std::map<int, std::string> Join(const std::vector<JsonNode>& events, const std::string& path) {
  std::map<int, std::string> texts;
  for (const JsonNode& event : events) {
    const std::vector<JsonNode> choices = event["choices"].Items().value();
    for (const JsonNode& choice : choices) {
      texts[choice["index"].Get<int>().value()] += TextAt(choice, path);
    }
  }
  return texts;
}

using OpenAi = OpenAiTest;

TEST_F(OpenAi, ListsItsModels) {
  options_.model_name = "org/\"é\"";
  Open();
  EXPECT_THAT(Get("/v1/models"), StartsWith("HTTP/1.1 503"));
  Serve();
  const auto get = [&](const std::string& path) {
    const std::string response = Get(path);
    return JsonNode::Parse(response.substr(response.find("\r\n\r\n")), path).value();
  };
  const JsonNode list = get("/v1/models");
  EXPECT_EQ(TextAt(list, "object"), "list");
  EXPECT_EQ(TextAt(list, "data.0.id"), options_.model_name);
  EXPECT_EQ(TextAt(list, "data.1.id"), "alias");
  EXPECT_EQ(JsonAt(list, "data.0.max_model_len"), "1024");
  EXPECT_EQ(JsonAt(get("/v1/models/org/%22%C3%A9%22"), ""), JsonAt(list, "data.0"));
  EXPECT_EQ(TextAt(get("/v1/models/other"), "error.code"), "model_not_found");
}

TEST_F(OpenAi, CompletesAPrompt) {
  Start();
  backend_->Script({kHello, kWorld, kEos});
  const JsonNode answer = Whole(kCompletions, R"("prompt": "Hi", "request_id": "mine")");
  EXPECT_EQ(TextAt(answer, "id"), "cmpl-mine");
  EXPECT_EQ(TextAt(answer, "object"), "text_completion");
  EXPECT_EQ(TextAt(answer, "model"), "tiny");
  EXPECT_EQ(JsonAt(answer, "choices"),
            R"([{"finish_reason":"stop","index":0,"logprobs":null,"text":" Hello world"}])");
  EXPECT_EQ(JsonAt(answer, "usage"),
            R"({"completion_tokens":3,"prompt_tokens":4,)"
            R"("prompt_tokens_details":{"cached_tokens":0},"total_tokens":7})");

  const JsonNode cut = Whole(kCompletions, R"("prompt": "Hi", "max_tokens": 1, "model": "alias")");
  EXPECT_EQ(TextAt(cut, "choices.0.finish_reason"), "length");
  EXPECT_EQ(TextAt(cut, "model"), "alias");
  EXPECT_EQ(TextAt(Whole(kCompletions, R"("prompt": "Hi", "stop": "o w")"), "choices.0.text"),
            " Hell");
  EXPECT_EQ(Requests("ok"), 3);
}

TEST_F(OpenAi, StreamsEachStepAsItEnds) {
  Start();
  backend_->Script({Byte('\n'), Byte(0xC3), Byte(0xA9), kEos});
  backend_->CloseGate();
  Connection connection(port());
  connection.Send(PostRequest(kCompletions, R"({"prompt": "Hi", "stream": true,
      "stream_options": {"include_usage": true, "continuous_usage_stats": true}})"));
  int tokens = 0;
  for (const std::string text : {"\n", "", "é"}) {
    backend_->LetThrough(1);
    if (tokens == 0) connection.ReadHead();
    const JsonNode event = ParseEvents(connection.ReadChunk(), /*done=*/false).at(0);
    EXPECT_EQ(TextAt(event, "choices.0.text"), text);
    EXPECT_EQ(JsonAt(event, "choices.0.finish_reason"), "null");
    EXPECT_EQ(JsonAt(event, "usage.completion_tokens"), std::to_string(++tokens));
  }
  backend_->OpenGate();
  const std::vector<JsonNode> last = ParseEvents(connection.ReadChunk());
  ASSERT_EQ(last.size(), 2);
  EXPECT_EQ(TextAt(last[0], "choices.0.finish_reason"), "stop");
  EXPECT_EQ(JsonAt(last[1], "choices"), "[]");
  EXPECT_EQ(JsonAt(last[1], "usage.total_tokens"), "8");

  for (const JsonNode& event : Events(kCompletions, R"("prompt": "Hi")")) {
    EXPECT_EQ(event["choices"].size(), 1);
    EXPECT_FALSE(event["usage"].present());
  }
}

TEST_F(OpenAi, NumbersTheChoicesOfSeveralPromptsInOrder) {
  Start();
  const std::string settings = R"("n": 3, "seed": 7, "ignore_eos": true, "echo": true, "prompt": )";
  const JsonNode both = Whole(kCompletions, settings + R"(["one", "four"])");
  EXPECT_EQ(JsonAt(both, "usage.prompt_tokens"), "11");
  EXPECT_EQ(JsonAt(both, "usage.completion_tokens"), "96");

  const std::map<int, std::string> texts = Join({both}, "text");
  EXPECT_EQ(Join(Events(kCompletions, settings + R"(["one", "four"])"), "text"), texts);
  std::set<std::string> distinct;
  for (const int prompt : {0, 1}) {
    const std::string text = prompt == 0 ? "one" : "four";
    for (const auto& [index, alone] :
         Join({Whole(kCompletions, settings + '"' + text + '"')}, "text")) {
      EXPECT_THAT(texts.at(3 * prompt + index), AllOf(alone, StartsWith(text)));
      distinct.insert(alone);
    }
  }
  EXPECT_EQ(distinct.size(), 6);
}

TEST_F(OpenAi, ScoresAnEchoedPromptAsGrpcDoes) {
  Start();
  v1::GenerateRequest request = Counting(100, 150, 2);  // Several steps' worth.
  request.MergeFrom(Request("logprobs: true prompt_logprobs: true top_logprobs: 2"));
  std::vector<ScoredToken> expected = Expected(request).prompt_scores;
  for (const ScoredToken& token : Expected(request).tokens) expected.push_back(token);
  std::string ids = "100";
  for (int id = 101; id < 250; ++id) absl::StrAppend(&ids, ",", id);

  const JsonNode answer = Whole(kCompletions, R"("echo": true, "logprobs": 2, "temperature": 0,
      "ignore_eos": true, "max_tokens": 2, "n": 2, "prompt": [[)" +
                                                  ids + "]]");
  EXPECT_EQ(JsonAt(answer, "choices.0.logprobs"), JsonAt(answer, "choices.1.logprobs"));
  const JsonNode scores = At(answer, "choices.0.logprobs");
  const std::vector<JsonNode> logprobs = scores["token_logprobs"].Items().value();
  const std::vector<JsonNode> tops = scores["top_logprobs"].Items().value();
  const std::vector<JsonNode> names = scores["tokens"].Items().value();
  ASSERT_EQ(logprobs.size(), 152);
  EXPECT_FALSE(logprobs[0].present() || tops[0].present());
  for (int i = 1; i < 152; ++i) {
    const double logprob = logprobs[i].Get<double>().value();
    EXPECT_EQ(static_cast<float>(logprob), expected[i - 1].logprob);
    EXPECT_EQ(tops[i][TextAt(names[i], "")].Get<double>().value(), logprob);
    EXPECT_GE(tops[i].size(), 2);
  }
}

TEST_F(OpenAi, NamesTokensAndGivesTheirOffsetsInCharacters) {
  Start();
  backend_->Script({kHello, kWorld});
  const std::string prompt = R"("prompt": "é</s>a", "logprobs": 0, )";
  const JsonNode echoed = Whole(kCompletions, prompt + R"("echo": true, "max_tokens": 2)");
  EXPECT_EQ(TextAt(echoed, "choices.0.text"), "é</s>a Hello world");
  EXPECT_EQ(JsonAt(echoed, "choices.0.logprobs.tokens"),
            R"(["<s>"," ","bytes:\\xc3","bytes:\\xa9","</s>"," ","a"," Hello"," world"])");
  EXPECT_EQ(JsonAt(echoed, "choices.0.logprobs.text_offset"), "[0,0,0,0,1,5,5,6,12]");
  EXPECT_EQ(
      JsonAt(Whole(kCompletions, prompt + R"("max_tokens": 2)"), "choices.0.logprobs.text_offset"),
      "[0,6]");

  const JsonNode scored = Whole(kCompletions, prompt + R"("echo": true, "max_tokens": 0)");
  EXPECT_EQ(TextAt(scored, "choices.0.text"), "é</s>a");
  EXPECT_EQ(At(scored, "choices.0.logprobs.token_logprobs").size(), 7);
}

TEST_F(OpenAi, ServesTokenIdsWithoutATokenizer) {
  has_tokenizer_ = false;
  Start();
  backend_->Script({kHello});
  const JsonNode answer =
      Whole(kCompletions, R"("prompt": [9], "max_tokens": 1, "logprobs": 0, "echo": true)");
  EXPECT_EQ(JsonAt(answer, "choices.0.logprobs.tokens"), R"(["token_id:9","token_id:261"])");
  EXPECT_EQ(Post(kCompletions, R"({"prompt": "text"})").status, 400);
}

}  // namespace
}  // namespace nibble::test
