#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/http/call_runner.h"
#include "server/http/service.h"
#include "server/http/wire.h"

namespace nibble {

class Session;

// The state that one server's sessions share. Only the sockets' thread touches the lists.
struct HttpServerState {
  const HttpService service;
  std::list<Session*> idle;  // Sessions without a call, least recently active first.
  std::list<Session*> busy;
  std::atomic<int64_t> buffered_bytes = 0;
  bool draining = false;
  bool warned_of_origin = false;
};

// The HTTP/1.1 state machine of one connection, which answers its requests in order. A subclass
// does the I/O. All of it runs on the sockets' thread.
class Session {
 public:
  Session(HttpServerState& server, HttpWorkers& workers);
  virtual ~Session() = default;

  // Starts the timeout for the TLS handshake, if there is to be one. The subclass calls OnHandshake
  // when it knows the peer, on a plain connection too.
  void AwaitHandshake() { RestartTimer(); }
  void OnHandshake(Caller peer);
  // Cancels the call, if there is one. It must be called before destruction, and is idempotent.
  void Close();
  // Closes the connection now if it is between requests, or else after its answer.
  void CloseWhenIdle();

 protected:
  // False if the connection's descriptor is one of those that are kept for probes.
  virtual bool MayHoldCall() = 0;
  // At most one read and one write are outstanding. They end in OnRead and OnWritten, or in Close.
  virtual void StartRead() = 0;
  virtual void StartWrite(std::string bytes) = 0;
  // Calls Close once the service's timeout has passed.
  virtual void RestartTimer() = 0;
  virtual void StopTimer() = 0;
  virtual void EndOutput() = 0;
  virtual void CloseSocket() = 0;
  // Returns a thread-safe function that posts OnPart to the sockets' thread, if the session still
  // exists.
  virtual CallRunner::Sink MakeSink() = 0;

  // Empty `bytes` mean that the caller has closed its side.
  void OnRead(std::string_view bytes);
  void OnWritten();
  void OnPart(const HttpResponse& part);

 private:
  enum class State { kReading, kAskingForBody, kAnswering, kDiscarding, kClosed };

  void AwaitRequest();
  void Read();
  void Parse();
  void Route();
  // Answers a preflight, or refuses a foreign page. Returns nothing for any other request.
  std::optional<HttpResponse> AnswerBrowser(const RequestHead& head);
  void Dispatch();
  void StartCall(const HttpPostHandler& handler, std::string body);
  void EndCall();
  // Updates the server's count of buffered bytes. Returns false if they grew beyond the limit.
  bool CountBody();
  // Answers before the request has been read to its end.
  void RefuseEarly(const HttpResponse& response);
  // Chooses the x-request-id of the request whose head has been read or refused.
  void Identify();
  HttpResponse Error(int status, std::string_view message) const;
  HttpResponse OverLimit(int status, std::string_view message) const;
  void MoveTo(std::list<Session*>& list);

  HttpServerState& server_;
  HttpWorkers& workers_;
  std::list<Session*>* list_;  // The list that holds `entry_`, until the session is closed.
  const std::list<Session*>::iterator entry_;

  const std::chrono::steady_clock::time_point opened_at_ = std::chrono::steady_clock::now();
  Caller caller_;
  State state_ = State::kReading;
  bool reading_ = false;
  bool between_requests_ = false;
  bool input_ended_ = false;
  bool more_parts_ = false;
  int64_t counted_bytes_ = 0;
  RequestReader reader_;
  ResponseWriter writer_;
  HttpRoutes::const_iterator route_;
  std::shared_ptr<CallRunner> call_;
};

}  // namespace nibble
