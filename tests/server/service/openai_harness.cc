#include "tests/server/service/openai_harness.h"

#include <cctype>
#include <sstream>

#include "server/api/json.h"

namespace nibble::test {

using ::testing::HasSubstr;

JsonNode At(const JsonNode& node, const std::string& path) {
  JsonNode found = node;
  std::istringstream steps(path);
  for (std::string step; std::getline(steps, step, '.');) {
    found = std::isdigit(step[0]) ? found.Items().value().at(std::stoi(step)) : found[step];
  }
  return found;
}

std::string JsonAt(const JsonNode& node, const std::string& path) { return Dump(At(node, path)); }

std::string TextAt(const JsonNode& node, const std::string& path) {
  return At(node, path).GetOr<std::string>("").value();
}

std::vector<JsonNode> ParseEvents(std::string body, bool done) {
  std::vector<JsonNode> events;
  while (body.starts_with("data: {")) {
    const size_t end = body.find('\n');
    EXPECT_EQ(body.substr(end, 2), "\n\n");
    events.push_back(JsonNode::Parse(body.substr(6, end - 6), "event").value());
    body.erase(0, end + 2);
  }
  EXPECT_EQ(body, done ? "data: [DONE]\n\n" : "");
  return events;
}

HttpReply OpenAiTest::Post(const std::string& path, const std::string& body) const {
  Connection connection(port());
  connection.Send(PostRequest(path, body));
  return connection.ReadReply();
}

JsonNode OpenAiTest::Whole(const std::string& path, const std::string& fields) const {
  const HttpReply reply = Post(path, "{" + fields + "}");
  EXPECT_EQ(reply.status, 200) << reply.body;
  EXPECT_THAT(reply.head, HasSubstr("Content-Type: application/json"));
  return JsonNode::Parse(reply.body, "answer").value();
}

std::vector<JsonNode> OpenAiTest::Events(const std::string& path, const std::string& fields) const {
  const HttpReply reply = Post(path, R"({"stream": true, )" + fields + "}");
  EXPECT_EQ(reply.status, 200) << reply.body;
  EXPECT_THAT(reply.head, HasSubstr("Content-Type: text/event-stream"));
  return ParseEvents(reply.body);
}

}  // namespace nibble::test
