#include "server/rpc/health_service.h"

#include <mutex>
#include <set>
#include <string>

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/rpc/inference_service.h"

namespace nibble {
namespace {

using grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

bool IsKnown(const std::string& service) {
  return service.empty() || service == kInferenceServiceName;
}

class Watcher;

struct HealthState {
  std::mutex mutex;  // Guards the watchers' state too. gRPC never runs their reactions inline.
  bool serving = false;
  bool closed = false;
  std::set<Watcher*> watchers;

  Response::ServingStatus status() const {
    return serving && !closed ? Response::SERVING : Response::NOT_SERVING;
  }
};

class Watcher final : public grpc::ServerWriteReactor<Response> {
 public:
  Watcher(HealthState& health, bool known) : health_(health), known_(known) {
    const std::lock_guard lock(health_.mutex);
    health_.watchers.insert(this);
    Advance();
  }

  // Sends the status if it has changed, or ends the call. The caller holds the health mutex.
  void Advance() {
    if (writing_ || finished_) return;
    const Response::ServingStatus status = known_ ? health_.status() : Response::SERVICE_UNKNOWN;
    if (!cancelled_ && status != response_.status()) {
      response_.set_status(status);
      writing_ = true;
      StartWrite(&response_);
    } else if (cancelled_ || health_.closed) {
      finished_ = true;
      Finish({grpc::StatusCode::UNAVAILABLE, "the server has stopped serving"});
    }
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(health_.mutex);
    writing_ = false;
    cancelled_ |= !ok;
    Advance();
  }

  void OnCancel() override {
    const std::lock_guard lock(health_.mutex);
    cancelled_ = true;
    Advance();
  }

  void OnDone() override {
    {
      const std::lock_guard lock(health_.mutex);
      health_.watchers.erase(this);
    }
    delete this;
  }

 private:
  HealthState& health_;
  const bool known_;
  Response response_;  // The last one sent; UNKNOWN before the first.
  bool writing_ = false;
  bool cancelled_ = false;
  bool finished_ = false;
};

class Service final : public HealthService, public grpc::health::v1::Health::CallbackService {
 public:
  grpc::Service& service() override { return *this; }
  void SetServing() override { Set(health_.serving); }
  void Close() override { Set(health_.closed); }

  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context,
                                  const HealthCheckRequest* request, Response* response) override {
    {
      const std::lock_guard lock(health_.mutex);
      response->set_status(health_.status());
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(
        IsKnown(request->service())
            ? grpc::Status::OK
            : grpc::Status(grpc::StatusCode::NOT_FOUND,
                           std::string("service must be empty or ") + kInferenceServiceName));
    return reactor;
  }

  grpc::ServerWriteReactor<Response>* Watch(grpc::CallbackServerContext*,
                                            const HealthCheckRequest* request) override {
    return new Watcher(health_, IsKnown(request->service()));
  }

 private:
  void Set(bool& flag) {
    const std::lock_guard lock(health_.mutex);
    flag = true;
    for (Watcher* watcher : health_.watchers) watcher->Advance();
  }

  HealthState health_;
};

}  // namespace

std::unique_ptr<HealthService> HealthService::Make() { return std::make_unique<Service>(); }

}  // namespace nibble
