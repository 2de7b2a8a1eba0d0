#include "server/http/session.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "server/log/log.h"

namespace nibble {

Session::Session(HttpServerState& server, HttpWorkers& workers)
    : server_(server),
      workers_(workers),
      list_(&server.idle),
      entry_(server.idle.insert(server.idle.end(), this)),
      reader_(server.service.limits) {}

void Session::OnHandshake(Caller peer) {
  if (state_ == State::kClosed) return;
  caller_ = std::move(peer);
  AwaitRequest();
}

void Session::AwaitRequest() {
  state_ = State::kReading;
  writer_ = {};
  caller_.key.reset();
  caller_.x_request_id = caller_.traceparent = "";
  RestartTimer();
  Parse();
}

void Session::Close() {
  if (state_ == State::kClosed) return;
  state_ = State::kClosed;
  EndCall();
  server_.buffered_bytes -= counted_bytes_;
  list_->erase(entry_);
  CloseSocket();
}

void Session::CloseWhenIdle() { between_requests_ ? Close() : writer_.CloseAfterwards(); }

void Session::OnRead(std::string_view bytes) {
  reading_ = between_requests_ = false;
  if (state_ == State::kClosed) return;
  input_ended_ = bytes.empty();
  if (input_ended_ && (call_ || state_ == State::kDiscarding)) return Close();
  if (state_ == State::kDiscarding) return Read();

  MoveTo(*list_);
  if (state_ == State::kAnswering && !writer_.keep_alive()) bytes = {};
  reader_.Append(bytes);
  if (state_ == State::kReading) return Parse();
  if (!call_) return;
  // Only a read reveals that the caller has left, so reading continues during a call. If too much
  // is pipelined, the rest is discarded and the connection closes after this answer.
  if (std::cmp_greater(reader_.unread_bytes(), server_.service.limits.header_bytes)) {
    writer_.CloseAfterwards();
  }
  Read();
}

void Session::OnWritten() {
  if (state_ == State::kClosed) return;
  if (state_ == State::kAskingForBody) {
    state_ = State::kReading;
    return Parse();
  }
  if (more_parts_) {
    StopTimer();
    return call_->OnWritten();
  }
  EndCall();
  if (writer_.keep_alive()) {
    between_requests_ = reader_.unread_bytes() == 0;
    return AwaitRequest();
  }
  // Closing a socket with input unread resets it, and the caller may then never see our answer.
  state_ = State::kDiscarding;
  EndOutput();
  Read();
}

void Session::OnPart(const HttpResponse& part) {
  if (state_ == State::kClosed) return;
  state_ = State::kAnswering;
  more_parts_ = part.more;
  RestartTimer();
  StartWrite(writer_.Frame(part, caller_.x_request_id));
}

void Session::Read() {
  if (input_ended_) return Close();
  if (!std::exchange(reading_, true)) StartRead();
}

void Session::Parse() {
  const HttpService& service = server_.service;
  while (state_ == State::kReading) {
    const RequestReader::Event event = reader_.Read();
    if (event == RequestReader::Event::kHead || event == RequestReader::Event::kRefused) Identify();
    if (!CountBody()) {
      const std::string message =
          absl::StrCat("the server already holds ", service.limits.buffered_bytes,
                       " bytes of request bodies; try again later");
      return RefuseEarly(OverLimit(429, message));
    }
    switch (event) {
      case RequestReader::Event::kNeedsMore:
        return Read();
      case RequestReader::Event::kHead:
        Route();
        break;
      case RequestReader::Event::kComplete:
        return Dispatch();
      case RequestReader::Event::kRefused:
        writer_.CloseAfterwards();
        writer_.SetCorsHeaders(service.origins.ResponseHeaders(reader_.refusal().origin));
        return RefuseEarly(OverLimit(reader_.refusal().status, reader_.refusal().message));
    }
  }
}

void Session::Route() {
  const HttpService& service = server_.service;
  const RequestHead& head = reader_.head();
  writer_ = ResponseWriter(head);
  const auto max_age = service.limits.max_age;
  if (server_.draining ||
      (max_age.count() > 0 && std::chrono::steady_clock::now() - opened_at_ > max_age)) {
    writer_.CloseAfterwards();
  }
  writer_.SetCorsHeaders(service.origins.ResponseHeaders(head.browser.origin));
  if (const auto answer = AnswerBrowser(head)) return RefuseEarly(*answer);
  route_ = std::ranges::find_if(service.routes, [&](const auto& route) {
    const bool is_folder = route.first.ends_with('/') && route.first != "/";
    return is_folder ? head.path.starts_with(route.first) : head.path == route.first;
  });
  if (route_ == service.routes.end()) {
    if (service.on_unknown_route) service.on_unknown_route();
    std::string message = Quoted(head.path) + " is not found; this port serves";
    for (const auto& [path, handler] : service.routes) absl::StrAppend(&message, " ", path);
    return RefuseEarly(Error(404, message));
  }
  const bool post = std::holds_alternative<HttpPostHandler>(route_->second);
  if (post ? head.method != "POST" : head.method != "GET" && head.method != "HEAD") {
    HttpResponse response = Error(405, post ? "use POST" : "use GET or HEAD");
    response.headers["Allow"] = post ? "POST" : "GET, HEAD";
    return RefuseEarly(response);
  }
  caller_.traceparent = head.traceparent;
  if (service.authorize) {
    const absl::Status verdict = service.authorize(head.path, head.authorization, caller_);
    if (!verdict.ok()) return RefuseEarly(Error(401, std::string(verdict.message())));
  }
  if (head.expects_continue) {
    state_ = State::kAskingForBody;
    StartWrite(kHttpContinue);
  }
}

std::optional<HttpResponse> Session::AnswerBrowser(const RequestHead& head) {
  const OriginPolicy& origins = server_.service.origins;
  const OriginHeaders& browser = head.browser;
  const bool is_preflight =
      head.method == "OPTIONS" && !browser.origin.empty() && !browser.request_method.empty();
  if (is_preflight && origins.Allows(browser.origin)) {
    return HttpResponse{.headers = OriginPolicy::PreflightHeaders(browser)};
  }
  if (!is_preflight && !origins.Refuses(browser)) return std::nullopt;
  // A browser hides the answer from such a page, so the log has to name the flag too.
  if (!std::exchange(server_.warned_of_origin, true)) {
    spdlog::warn("A web page was refused for its origin; --allow-origin would let it call");
  }
  const std::string message = absl::StrCat("pages of the origin ", Quoted(browser.origin),
                                           " may not call this server; see --allow-origin");
  return OverLimit(403, message);
}

void Session::Dispatch() {
  std::string body = reader_.Finish();
  CountBody();
  if (const auto* get = std::get_if<HttpGetHandler>(&route_->second)) {
    return OnPart((*get)(std::string_view(reader_.head().path).substr(route_->first.size())));
  }
  const int max_calls = server_.service.limits.connections * 7 / 8;
  if (std::ssize(server_.busy) >= max_calls) {
    return OnPart(
        OverLimit(429, absl::StrCat(max_calls, " HTTP requests are in flight; try again later")));
  }
  if (!MayHoldCall()) {
    writer_.CloseAfterwards();
    return OnPart(OverLimit(429, "the server is short of file descriptors; try again later"));
  }
  StartCall(std::get<HttpPostHandler>(route_->second), std::move(body));
}

void Session::StartCall(const HttpPostHandler& handler, std::string body) {
  state_ = State::kAnswering;
  StopTimer();
  MoveTo(server_.busy);
  server_.buffered_bytes += std::ssize(body);
  const auto uncount = [&server = server_](const std::string* counted) {
    server.buffered_bytes -= std::ssize(*counted);
    delete counted;
  };
  call_ = std::make_shared<CallRunner>(workers_, MakeSink());
  call_->Start(handler, caller_, {new std::string(std::move(body)), uncount});
  Read();
}

void Session::EndCall() {
  if (!call_) return;
  std::exchange(call_, nullptr)->Close();
  MoveTo(server_.idle);
}

bool Session::CountBody() {
  const int64_t bytes = reader_.body_bytes();
  const int64_t growth = bytes - std::exchange(counted_bytes_, bytes);
  return (server_.buffered_bytes += growth) <= server_.service.limits.buffered_bytes || growth <= 0;
}

void Session::RefuseEarly(const HttpResponse& response) {
  if (reader_.head().has_body) writer_.CloseAfterwards();
  reader_.Finish();
  CountBody();
  OnPart(response);
}

void Session::Identify() {
  constexpr size_t kMaxIdBytes = 256;
  if (!server_.service.new_request_id || !caller_.x_request_id.empty()) return;
  const std::string& given = reader_.head().x_request_id;
  const auto is_printable = [](char byte) { return byte >= ' ' && byte <= '~'; };
  const bool usable =
      !given.empty() && given.size() <= kMaxIdBytes && std::ranges::all_of(given, is_printable);
  caller_.x_request_id = usable ? given : server_.service.new_request_id();
}

HttpResponse Session::Error(int status, std::string_view message) const {
  for (const auto& [prefix, format] : server_.service.error_formats) {
    if (reader_.head().path.starts_with(prefix)) return format(status, message);
  }
  return server_.service.format_error(status, message);
}

HttpResponse Session::OverLimit(int status, std::string_view message) const {
  if (server_.service.on_refusal) server_.service.on_refusal(caller_, status, message);
  return Error(status, message);
}

void Session::MoveTo(std::list<Session*>& list) {
  list.splice(list.end(), *std::exchange(list_, &list), entry_);
}

}  // namespace nibble
