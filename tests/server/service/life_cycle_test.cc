// What an operator sees: ports, health, reflection, metrics, failure and shutdown.
#include <future>
#include <string>
#include <thread>

#include "grpc/health/v1/health.grpc.pb.h"
#include "tests/server/service/harness.h"

namespace nibble::test {
namespace {

using absl::StatusCode;
using grpc::health::v1::Health;
using grpc::health::v1::HealthCheckRequest;
using HealthResponse = grpc::health::v1::HealthCheckResponse;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

HealthCheckRequest About(const std::string& service) {
  HealthCheckRequest request;
  request.set_service(service);
  return request;
}

class LifeCycle : public ServiceTest {
 protected:
  absl::StatusOr<HealthResponse::ServingStatus> Check(const std::string& service) {
    grpc::ClientContext context;
    HealthResponse response;
    RETURN_IF_ERROR(
        FromGrpc(Health::NewStub(Connect())->Check(&context, About(service), &response)));
    return response.status();
  }

  void ExpectHealth(bool ready) {
    const auto status = ready ? HealthResponse::SERVING : HealthResponse::NOT_SERVING;
    EXPECT_EQ(Check("").value(), status);
    EXPECT_EQ(Check("nibble.v1.Inference").value(), status);
    EXPECT_THAT(Get("/health"), StartsWith(ready ? "HTTP/1.1 200" : "HTTP/1.1 503"));
    EXPECT_THAT(Get("/live"), StartsWith("HTTP/1.1 200"));
  }

  void ExpectUnavailable(const std::string& reason) {
    const auto unavailable = AllOf(HasCode(StatusCode::kUnavailable), FailsWith(reason));
    EXPECT_THAT(GenerateBothWays(Counting(0, 1, 1)).status, unavailable);
    for (const std::string name : {"Tokenize", "Detokenize", "GetModelInfo"}) {
      EXPECT_THAT(CallRaw("/nibble.v1.Inference/" + name, ""), unavailable);
    }
  }
};

TEST_F(LifeCycle, BothPortsAnswerWhileTheModelLoads) {
  Open();
  ExpectHealth(false);
  ExpectUnavailable("loading");
  EXPECT_EQ(Requests("refused"), 2);
  Serve();
  ExpectHealth(true);
  EXPECT_THAT(Check("other"), HasCode(StatusCode::kNotFound));
}

TEST_F(LifeCycle, AHealthWatcherSeesEachChange) {
  Open();
  const auto health = Health::NewStub(Connect());
  grpc::ClientContext context;
  const auto watch = health->Watch(&context, About(""));
  grpc::ClientContext other_context;
  const auto other = health->Watch(&other_context, About("other"));
  const auto next = [](const auto& reader) {
    HealthResponse response;
    return reader->Read(&response) ? response.status() : HealthResponse::UNKNOWN;
  };
  EXPECT_EQ(next(other), HealthResponse::SERVICE_UNKNOWN);
  other_context.TryCancel();
  EXPECT_EQ(other->Finish().error_code(), grpc::StatusCode::CANCELLED);

  EXPECT_EQ(next(watch), HealthResponse::NOT_SERVING);
  Serve();
  EXPECT_EQ(next(watch), HealthResponse::SERVING);
  backend_->Fail(absl::InternalError("fault"));
  EXPECT_FALSE(Generate(Counting(0, 1, 1)).status.ok());
  EXPECT_EQ(next(watch), HealthResponse::NOT_SERVING);
  EXPECT_EQ(watch->Finish().error_code(), grpc::StatusCode::UNAVAILABLE);
}

TEST_F(LifeCycle, AFailedDeviceEndsEveryCallAndTurnsHealthOff) {
  std::promise<absl::Status> reported;
  options_.on_failure = [&](const absl::Status& failure) { reported.set_value(failure); };
  Start();
  backend_->CloseGate();
  Stream stream(*stub_, Counting(0, 5, 100));
  ASSERT_TRUE(backend_->AwaitStepsStarted(1));
  backend_->Fail(absl::InternalError("illegal address"));

  EXPECT_THAT(reported.get_future().get(), FailsWith("illegal address"));
  EXPECT_THAT(stream.Finish().status,
              AllOf(HasCode(StatusCode::kUnavailable), FailsWith("illegal address")));
  ExpectHealth(false);
  ExpectUnavailable("illegal address");
  EXPECT_EQ(Requests("error"), 1);
  EXPECT_TRUE(AwaitIdle());
}

TEST_F(LifeCycle, AShutdownEndsCallsInFlightWithUnavailable) {
  capacity_.slots = 1;
  Start();
  backend_->CloseGate();
  backend_->LetThrough(1);
  Stream running(*stub_, Counting(0, 5, 100));
  ASSERT_TRUE(running.Read());
  auto queued = std::async(std::launch::async, [&] { return Generate(Counting(1, 5, 100)); });
  EXPECT_TRUE(AwaitMetric("nibble_requests_waiting", 1));

  // The calls end without waiting for the step under way, and only the shutdown itself does.
  const std::jthread stopper([&] { server_.reset(); });
  const auto stopped = AllOf(HasCode(StatusCode::kUnavailable), FailsWith("shutting down"));
  EXPECT_THAT(running.Finish().status, stopped);
  EXPECT_THAT(queued.get().status, stopped);
  backend_->OpenGate();
}

TEST_F(LifeCycle, APortInUseIsAnErrorThatNamesItsFlag) {
  Open();
  EXPECT_THAT(Server::Open({.grpc = server_->grpc_address()}),
              AllOf(FailsWith("--grpc-listen"), FailsWith(server_->grpc_address().ToString())));
  EXPECT_THAT(Server::Open({.http = server_->http_address()}),
              AllOf(FailsWith("--http-listen"), FailsWith("in use")));
}

TEST_F(LifeCycle, BothVersionsOfReflectionListAndDescribeEveryService) {
  options_.guard.api_key = "reflection needs none";
  Open();
  for (const std::string version : {"v1", "v1alpha"}) {
    SCOPED_TRACE(version);
    const std::string service = "grpc.reflection." + version + ".ServerReflection";
    const auto ask = [&](int field, const std::string& text) {
      const std::string head{static_cast<char>(field << 3 | 2), static_cast<char>(text.size())};
      return CallRaw("/" + service + "/ServerReflectionInfo", head + text).value();
    };
    constexpr int kFile = 3, kSymbol = 4, kExtension = 5, kExtensions = 6, kListServices = 7;
    EXPECT_THAT(ask(kListServices, ""),
                AllOf(HasSubstr("nibble.v1.Inference"), HasSubstr("grpc.health.v1.Health"),
                      HasSubstr("grpc.reflection.v1.ServerReflection"),
                      HasSubstr("grpc.reflection.v1alpha.ServerReflection")));
    EXPECT_THAT(ask(kSymbol, "nibble.v1.Inference"), HasSubstr("GenerateStream"));
    EXPECT_THAT(ask(kSymbol, "grpc.health.v1.Health"), HasSubstr("NOT_SERVING"));
    // For v1alpha, this field is in an imported file.
    EXPECT_THAT(ask(kSymbol, service), HasSubstr("file_descriptor_proto"));
    EXPECT_THAT(ask(kFile, "nibble/v1/inference.proto"), HasSubstr("GenerateStream"));
    EXPECT_THAT(ask(kFile, "other.proto"), HasSubstr("no such file"));
    EXPECT_THAT(ask(kSymbol, "other"), HasSubstr("no such symbol"));
    EXPECT_THAT(ask(kExtension, ""), HasSubstr("no such extension"));
    EXPECT_THAT(ask(kExtensions, "other"), HasSubstr("no such message"));
    // The answer is field 5, which holds the message's name and no number.
    EXPECT_THAT(ask(kExtensions, "nibble.v1.GenerateRequest"),
                ::testing::EndsWith("\x2a\x1b\x0a\x19nibble.v1.GenerateRequest"));
    EXPECT_THAT(ask(15, ""), HasSubstr("asks for nothing"));
  }
}

TEST_F(LifeCycle, UnknownRoutesAreCountedByProtocolAlone) {
  Start();
  const auto counts = [&] {
    return std::pair(Metric("nibble_unknown_routes_total", R"(protocol="http")"),
                     Metric("nibble_unknown_routes_total", R"(protocol="grpc")"));
  };
  ExpectHealth(true);
  EXPECT_THAT(Get("/v1/completions"), StartsWith("HTTP/1.1 405"));
  EXPECT_THAT(Get("/v1/models/other"), StartsWith("HTTP/1.1 404"));
  EXPECT_EQ(counts(), std::pair(0.0, 0.0));

  for (const char* path : {"/astray", "/v1/astray", "/v1/messages/astray"}) {
    EXPECT_THAT(Get(path), StartsWith("HTTP/1.1 404"));
  }
  for (const char* method : {"/nibble.v1.Inference/astray", "/astray/Generate"}) {
    EXPECT_THAT(CallRaw(method, ""), HasCode(StatusCode::kUnimplemented));
  }
  EXPECT_EQ(counts(), std::pair(3.0, 2.0));
  EXPECT_EQ(Requests("refused"), 0);
  EXPECT_THAT(Get("/metrics"), ::testing::Not(HasSubstr("astray")));
}

TEST_F(LifeCycle, EverySeriesExistsBeforeTheModelLoads) {
  Open();
  EXPECT_THAT(Get("/metrics"), HasSubstr("Content-Type: text/plain; version=0.0.4"));
  for (const std::string name :
       {"requests_running", "requests_waiting", "kv_cache_usage_ratio", "prompt_tokens_total",
        "cached_tokens_total", "generated_tokens_total", "preemptions_total", "late_masks_total",
        "time_to_first_token_seconds_count", "inter_token_seconds_count",
        "request_duration_seconds_count", "queue_seconds_count", "step_tokens_count"}) {
    EXPECT_EQ(Metric("nibble_" + name), 0) << name;
  }
  for (const char* outcome : {"ok", "cancelled", "refused", "error"}) {
    EXPECT_EQ(Requests(outcome), 0);
  }
  for (const std::string path : {R"(path="gemv")", R"(path="qmm")"}) {
    EXPECT_EQ(Metric("nibble_steps_total", path), 0);
    EXPECT_EQ(Metric("nibble_step_seconds_bucket", path + R"(,le="0.001")"), 0);
  }
}

TEST_F(LifeCycle, MetricsFollowARequestAndNeverWaitForAStep) {
  Start();
  backend_->CloseGate();
  Stream stream(*stub_, Counting(0, 20, 5));
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  EXPECT_EQ(Metric("nibble_kv_cache_usage_ratio"), 2.0 / 256);
  ExpectHealth(true);
  backend_->OpenGate();
  ASSERT_OK(stream.Finish().status);

  // All of it is there by the time that the caller has its answer.
  EXPECT_EQ(Metric("nibble_requests_running"), 0);
  EXPECT_EQ(Metric("nibble_kv_cache_usage_ratio"), 0);
  EXPECT_EQ(Requests("ok"), 1);
  EXPECT_EQ(Metric("nibble_prompt_tokens_total"), 20);
  EXPECT_EQ(Metric("nibble_generated_tokens_total"), 5);
  EXPECT_EQ(Metric("nibble_steps_total", R"(path="qmm")"), 1);
  EXPECT_EQ(Metric("nibble_steps_total", R"(path="gemv")"), 4);
  EXPECT_EQ(Metric("nibble_step_seconds_count", R"(path="gemv")"), 4);
  EXPECT_EQ(Metric("nibble_step_tokens_sum"), 24);
  EXPECT_EQ(Metric("nibble_queue_seconds_count"), 1);
  EXPECT_EQ(Metric("nibble_time_to_first_token_seconds_count"), 1);
  EXPECT_EQ(Metric("nibble_inter_token_seconds_count"), 4);
  EXPECT_EQ(Metric("nibble_request_duration_seconds_count"), 1);
}

TEST_F(LifeCycle, AModelsNameStaysTextInLabels) {
  options_.model_name = "a\"} 1\n\\é";
  Open();
  EXPECT_THAT(Get("/metrics"), HasSubstr(R"(nibble_requests_running{model_name="a\"} 1\n\\é"} 0)"));
}

}  // namespace
}  // namespace nibble::test
