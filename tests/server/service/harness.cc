#include "tests/server/service/harness.h"

#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <cmath>
#include <sstream>
#include <thread>

#include "absl/strings/str_format.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "tests/server/service/http_client.h"
#include "tests/support/files.h"

namespace nibble::test {
namespace {

constexpr auto kPatience = std::chrono::seconds(60);

void SetPatience(grpc::ClientContext& context) {
  context.set_deadline(std::chrono::system_clock::now() + kPatience);
}

std::shared_ptr<const Tokenizer> LoadTokenizer() {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) {
    absl::StrAppendFormat(&bytes, R"("<0x%02X>": %d, )", byte, Byte(byte));
  }
  const TempFolder folder;
  WriteFile(folder.path() / "tokenizer_config.json", R"({"eos_token": "</s>"})");
  WriteFile(folder.path() / "tokenizer.json", R"({
    "added_tokens": [
      {"id": 0, "content": "<unk>", "special": true, "normalized": false},
      {"id": 1, "content": "<s>", "special": true, "normalized": false},
      {"id": 2, "content": "</s>", "special": true, "normalized": false},
      {"id": 3, "content": "<end>", "special": true, "normalized": false}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "merges": [],
      "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "<end>": 3, )" +
                                                  bytes + R"(
        "▁": 260, "▁Hello": 261, "▁world": 262, "▁the▁end.": 263}}})");
  return Tokenizer::Load(FolderCheckpoint(folder.path())).value();
}

// All that must not depend on the kind of call.
std::string Comparable(v1::GenerateResponse answer) {
  answer.clear_timings();
  answer.mutable_usage()->clear_cached_tokens();
  for (v1::ToolCall& call : *answer.mutable_tool_calls()) call.clear_id();
  std::string others;
  for (const v1::GenerateResponse& choice : answer.other_choices()) others += Comparable(choice);
  answer.clear_other_choices();
  return answer.SerializeAsString() + others;
}

}  // namespace

absl::Status RecordingBackend::Forward(const StepPlan& plan) {
  if (!plan.resets.empty()) {
    const std::lock_guard lock(reset_mutex_);
    last_reset_ = plan.resets.back();
  }
  return FakeBackend::Forward(plan);
}

SlotReset RecordingBackend::last_reset() const {
  const std::lock_guard lock(reset_mutex_);
  return last_reset_;
}

std::vector<TokenId> Reply::token_ids() const {
  return {answer.token_ids().begin(), answer.token_ids().end()};
}

Stream::Stream(v1::Inference::Stub& stub, const v1::GenerateRequest& request) {
  SetPatience(context_);
  reader_ = stub.GenerateStream(&context_, request);
}

Stream::~Stream() {
  if (!reader_) return;
  Cancel();
  Finish();
}

bool Stream::Read() {
  v1::GenerateResponse delta;
  // Parsing also fails if the text is not UTF-8.
  if (!reader_->Read(&delta)) return false;
  v1::GenerateResponse& first = reply_.answer;
  while (first.other_choices_size() < delta.index()) first.add_other_choices();
  auto& choice = delta.index() == 0 ? first : *first.mutable_other_choices(delta.index() - 1);
  EXPECT_EQ(choice.finish_reason(), v1::FINISH_REASON_UNSPECIFIED) << "after the last delta";
  const std::string text = choice.text() + delta.text();
  const std::string reasoning = choice.reasoning() + delta.reasoning();
  choice.MergeFrom(delta);
  choice.set_text(text);
  choice.set_reasoning(reasoning);
  reply_.deltas.push_back(std::move(delta));
  return true;
}

Reply Stream::Finish() {
  while (Read()) continue;
  reply_.status = FromGrpc(reader_->Finish());
  reader_.reset();
  return std::move(reply_);
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

v1::GenerateRequest Request(const std::string& text) {
  v1::GenerateRequest request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

v1::GenerateRequest Counting(TokenId first, int prompt_tokens, int max_tokens) {
  v1::GenerateRequest request = Request("temperature: 0 ignore_eos: true");
  for (int i = 0; i < prompt_tokens; ++i) request.add_token_ids((first + i) % kVocabularySize);
  request.set_max_tokens(max_tokens);
  return request;
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

ServiceTest::ServiceTest() {
  spdlog::set_level(spdlog::level::off);
  options_.model_name = "tiny";
}

ServiceTest::~ServiceTest() {
  if (server_ && backend_) backend_->OpenGate();
  stub_.reset();  // The server would wait for the connection to close.
}

void ServiceTest::Open() {
  server_ = Server::Open(options_).value();
  stub_ = v1::Inference::NewStub(Connect());
}

void ServiceTest::Serve() {
  static const std::shared_ptr<const Tokenizer> tokenizer = LoadTokenizer();
  auto backend = std::make_unique<RecordingBackend>(capacity_);
  backend_ = backend.get();
  ServedModel model{.names = {options_.model_name, "alias"},
                    .backend = std::move(backend),
                    .tokenizer = has_tokenizer_ ? tokenizer : nullptr,
                    .config = config_};
  if (!chat_template_.empty()) {
    model.chat_template = ChatTemplate::Load(FolderCheckpoint(TempFolder().path()),
                                             TemplateSource{.text = chat_template_}, tokenizer);
  }
  server_->Serve(std::move(model));
}

std::shared_ptr<grpc::Channel> ServiceTest::Connect(grpc::ChannelArguments arguments) const {
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel("ipv4:" + server_->grpc_address().ToString(),
                                   grpc::InsecureChannelCredentials(), arguments);
}

Reply ServiceTest::Generate(const v1::GenerateRequest& request) {
  grpc::ClientContext context;
  SetPatience(context);
  return Generate(request, context);
}

Reply ServiceTest::Generate(const v1::GenerateRequest& request, grpc::ClientContext& context) {
  Reply reply;
  reply.status = FromGrpc(stub_->Generate(&context, request, &reply.answer));
  return reply;
}

Reply ServiceTest::GenerateStream(const v1::GenerateRequest& request) {
  return Stream(*stub_, request).Finish();
}

Reply ServiceTest::GenerateBothWays(const v1::GenerateRequest& request) {
  v1::GenerateRequest repeatable = request;
  if (request.request_id().empty()) repeatable.set_request_id("both");
  if (!request.has_seed()) repeatable.set_seed(1);
  const Reply unary = Generate(repeatable);
  Reply stream = GenerateStream(repeatable);
  EXPECT_EQ(unary.status, stream.status);
  EXPECT_TRUE(Comparable(unary.answer) == Comparable(stream.answer))
      << unary.answer.DebugString() << "differs from\n"
      << stream.answer.DebugString();
  return stream;
}

absl::StatusOr<std::string> ServiceTest::CallRaw(const std::string& method,
                                                 const std::string& bytes) {
  grpc::GenericStub stub(Connect());
  grpc::ClientContext context;
  SetPatience(context);
  grpc::CompletionQueue queue;
  const grpc::Slice request(bytes);
  const auto call = stub.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&request, 1), &queue);
  call->StartCall();
  grpc::ByteBuffer response;
  grpc::Status status;
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  EXPECT_TRUE(queue.Next(&tag, &ok));
  RETURN_IF_ERROR(FromGrpc(status));
  grpc::Slice whole;
  RETURN_IF_ERROR(FromGrpc(response.DumpToSingleSlice(&whole)));
  return std::string(whole.begin(), whole.end());
}

Completion ServiceTest::Expected(const v1::GenerateRequest& request) const {
  return backend_->Expected({.prompt = {request.token_ids().begin(), request.token_ids().end()},
                             .max_tokens = request.max_tokens(),
                             .logprobs = request.logprobs(),
                             .prompt_logprobs = request.prompt_logprobs(),
                             .top_logprobs = request.top_logprobs()});
}

std::string ServiceTest::Get(const std::string& path) const {
  return HttpGet(server_->http_address().port, path);
}

double ServiceTest::Metric(const std::string& name, const std::string& label) const {
  const std::string series =
      absl::StrCat(name, R"({model_name="tiny")", label.empty() ? "" : ",", label, "} ");
  std::istringstream lines(Get("/metrics"));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(series)) return std::stod(line.substr(series.size()));
  }
  ADD_FAILURE() << "no series " << series;
  return NAN;
}

double ServiceTest::Requests(const std::string& outcome) const {
  return Metric("nibble_requests_total", "outcome=\"" + outcome + '"');
}

bool ServiceTest::AwaitMetric(const std::string& name, double value) const {
  return Eventually([&] { return Metric(name) == value; });
}

bool ServiceTest::AwaitRequests(const std::string& outcome, double value) const {
  return Eventually([&] { return Requests(outcome) == value; });
}

bool ServiceTest::AwaitIdle() const {
  return AwaitMetric("nibble_requests_waiting", 0) && AwaitMetric("nibble_requests_running", 0) &&
         AwaitMetric("nibble_kv_cache_usage_ratio", 0);
}

}  // namespace nibble::test
