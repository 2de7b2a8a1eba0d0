// The real server on loopback ports, with the fake back end behind it.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/channel_arguments.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "nibble/v1/inference.grpc.pb.h"
#include "server/app/server.h"
#include "tests/server/engine/fake_backend.h"
#include "tests/support/status.h"

namespace nibble::test {

// The tokenizer is of Llama 2's kind: it adds BOS and a leading space, and falls back on bytes.
constexpr TokenId kBos = 1, kEos = 2, kSecondEos = 3;
constexpr TokenId Byte(unsigned char byte) { return 4 + byte; }
constexpr TokenId kSpace = 260, kHello = 261, kWorld = 262, kEndOfStory = 263;  // " the end."
constexpr TokenId kPadding = 270;  // A row of the model that the tokenizer lacks.
constexpr int kVocabularySize = 272;

class RecordingBackend : public FakeBackend {
 public:
  explicit RecordingBackend(const Capacity& capacity) : FakeBackend(capacity, kVocabularySize) {}
  absl::Status Forward(const StepPlan& plan) override;
  SlotReset last_reset() const;

 private:
  mutable std::mutex reset_mutex_;
  SlotReset last_reset_;
};

struct Reply {
  absl::Status status;
  v1::GenerateResponse answer;  // For a stream, the deltas joined.
  std::vector<v1::GenerateResponse> deltas;

  std::vector<TokenId> token_ids() const;
};

// A GenerateStream call, which reads only when asked to.
class Stream {
 public:
  Stream(v1::Inference::Stub& stub, const v1::GenerateRequest& request);
  ~Stream();  // Cancels.

  bool Read();
  Reply Finish();  // Reads the rest.
  void Cancel() { context_.TryCancel(); }
  const Reply& so_far() const { return reply_; }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReader<v1::GenerateResponse>> reader_;
  Reply reply_;
};

absl::Status FromGrpc(const grpc::Status& status);
// From the text format of Protocol Buffers.
v1::GenerateRequest Request(const std::string& text);
// A greedy request that runs to `max_tokens`. Prompts that start differently share no prefix.
v1::GenerateRequest Counting(TokenId first, int prompt_tokens, int max_tokens);
// False if the condition does not come true within a minute.
[[nodiscard]] bool Eventually(const std::function<bool()>& condition);

MATCHER_P(HasCode, code, "") { return StatusOf(arg).code() == code; }

class ServiceTest : public ::testing::Test {
 protected:
  ServiceTest();
  ~ServiceTest() override;

  void Open();
  void Serve();
  void Start() {
    Open();
    Serve();
  }

  // A connection of its own.
  std::shared_ptr<grpc::Channel> Connect(grpc::ChannelArguments arguments = {}) const;

  Reply Generate(const v1::GenerateRequest& request);
  Reply Generate(const v1::GenerateRequest& request, grpc::ClientContext& context);
  Reply GenerateStream(const v1::GenerateRequest& request);
  // Checks that Generate and GenerateStream agree, and returns the stream's reply.
  Reply GenerateBothWays(const v1::GenerateRequest& request);
  // Sends one message to any method, and returns the one that comes back.
  absl::StatusOr<std::string> CallRaw(const std::string& method, const std::string& bytes);
  // What a request from Counting must give.
  Completion Expected(const v1::GenerateRequest& request) const;

  std::string Get(const std::string& path) const;
  // The value of the one series of this name, with `label` if it has one beside the model's name.
  double Metric(const std::string& name, const std::string& label = "") const;
  double Requests(const std::string& outcome) const;
  [[nodiscard]] bool AwaitMetric(const std::string& name, double value) const;
  [[nodiscard]] bool AwaitRequests(const std::string& outcome, double value) const;
  // Until all three gauges are zero.
  [[nodiscard]] bool AwaitIdle() const;

  // Tests may change these before they start the server.
  ServerOptions options_;
  Capacity capacity_ = FakeBackend::kDefaultCapacity;
  GenerationConfig config_{.eos_tokens = {kSecondEos}};  // The tokenizer names kEos.
  bool has_tokenizer_ = true;
  std::string chat_template_;  // Empty for none.

  std::unique_ptr<Server> server_;
  RecordingBackend* backend_ = nullptr;  // The server's.
  std::unique_ptr<v1::Inference::Stub> stub_;
};

}  // namespace nibble::test
