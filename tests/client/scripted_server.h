#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "nibble/v1/inference.pb.h"

namespace nibble::test {

// A real gRPC server on a free loopback port, whose generations are the test's to decide. Its
// tokens are bytes, its vocabulary is 256 and its context 1,000.
class ScriptedServer {
 public:
  // Returns false once the caller has left.
  using Send = std::function<bool(const v1::GenerateResponse&)>;
  // Runs on a thread of its own for each call. Generate answers with the deltas merged.
  using Script = std::function<absl::Status(const v1::GenerateRequest&, const Send&)>;

  explicit ScriptedServer(Script script = nullptr);
  ~ScriptedServer();  // Waits for the scripts that still run.

  const std::string& address() const { return address_; }
  std::vector<v1::GenerateRequest> requests() const;
  void SetServing(bool serving);

 private:
  class Service;
  std::unique_ptr<Service> service_;
  std::string address_;
};

// A delta with this text, and a token for each of its bytes.
v1::GenerateResponse Delta(const std::string& text);

// A script that sends a delta for each text, and ends with `status`.
ScriptedServer::Script Says(std::vector<std::string> texts, absl::Status status = {});

// A script that sends deltas until the caller leaves.
absl::Status TalkForever(const v1::GenerateRequest& request, const ScriptedServer::Send& send);

}  // namespace nibble::test
