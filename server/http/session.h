#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>

#include "server/http/call_runner.h"
#include "server/http/site.h"
#include "server/http/wire.h"

namespace nibble {

class Session;

// What the sessions of one port share. Only the sockets' thread touches the lists.
struct HttpPort {
  const HttpSite site;
  std::list<Session*> idle;  // Without a call. The one that has been quiet for longest comes first.
  std::list<Session*> busy;
  std::atomic<int64_t> buffered_bytes = 0;
  bool leaving = false;
};

// The requests and responses of one connection, in turn. A subclass moves the bytes. All of it runs
// on the sockets' thread.
class Session {
 public:
  Session(HttpPort& port, HttpWorkers& workers);
  virtual ~Session() = default;

  // Gives the caller the site's timeout to show who it is. It is over with Greet.
  void AwaitGreeting() { RestartTimer(); }
  void Greet(Caller peer);
  // Cancels the call, if there is one. It must happen before destruction, and may happen again.
  void Close();
  // Closes the connection now if it is between requests, or else after its answer.
  void Dismiss();

 protected:
  // False if the connection's descriptor is one of those that are kept for probes.
  virtual bool MayHoldCall() = 0;
  // At most one read and one write are outstanding. Each ends in its namesake below, or in Close.
  virtual void StartRead() = 0;
  virtual void StartWrite(std::string bytes) = 0;
  // Calls Close once the site's timeout has passed.
  virtual void RestartTimer() = 0;
  virtual void StopTimer() = 0;
  virtual void EndOutput() = 0;
  virtual void CloseSocket() = 0;
  // A function for any thread, which has OnPart called if the session still exists.
  virtual CallRunner::Sink MakeSink() = 0;

  // No bytes mean that the caller has closed its side.
  void OnRead(std::string_view bytes);
  void OnWritten();
  void OnPart(const HttpResponse& part);

 private:
  enum class State { kReading, kAskingForBody, kAnswering, kDiscarding, kClosed };

  void AwaitRequest();
  void Read();
  void Parse();
  void Route();
  void Dispatch();
  void StartCall(const HttpPostHandler& handler, std::string body);
  void EndCall();
  // Brings the port's count of buffered bytes up to date. False if they grew beyond the limit.
  bool CountBody();
  // Answers before the request has been read to its end.
  void RefuseEarly(const HttpResponse& response);
  HttpResponse OverLimit(int status, std::string_view message) const;
  void MoveTo(std::list<Session*>& list);

  HttpPort& port_;
  HttpWorkers& workers_;
  std::list<Session*>* list_;  // The one that holds `entry_`, until the session is closed.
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
