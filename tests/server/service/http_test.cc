// The HTTP server by itself: framing, calls and limits.
#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <semaphore>
#include <string>
#include <thread>

#include "server/http/http_server.h"
#include "tests/server/service/http_client.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using std::chrono::milliseconds;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class Http : public ::testing::Test {
 protected:
  // The POST routes give the body back: whole, byte by byte, over and over, or never to its end.
  void Start(const HttpLimits& limits = {}) {
    HttpService service{.limits = limits};
    service.format_error = [](int status, std::string_view text) {
      return HttpResponse{status, std::string(text)};
    };
    service.routes["/hello"] = [](std::string_view) { return HttpResponse{200, "hi"}; };
    service.routes["/below/"] = [](std::string_view rest) {
      return HttpResponse{200, std::string(rest)};
    };
    service.routes["/whole"] = Route([](std::string& body) { return HttpResponse{200, body}; });
    service.routes["/bytes"] = Route([](std::string& body) {
      HttpResponse part{.body = body.substr(0, 1), .more = !body.empty()};
      body.erase(0, 1);
      return part;
    });
    service.routes["/endless"] = Route([this](std::string& body) {
      ++parts_;
      return HttpResponse{.body = body, .more = true};
    });
    service.routes["/open"] = Route([](std::string& body) -> std::optional<HttpResponse> {
      if (body.empty()) return std::nullopt;
      return HttpResponse{.body = std::exchange(body, ""), .more = true};
    });
    server_ = HttpServer::Start("127.0.0.1", 0, std::move(service)).value();
    port_ = server_->port();
  }

  [[nodiscard]] bool AwaitEndOfCall() { return ended_.try_acquire_for(std::chrono::minutes(1)); }

  std::counting_semaphore<> ended_{0};
  std::atomic<int> parts_ = 0;
  std::unique_ptr<HttpServer> server_;
  int port_ = 0;

 private:
  using Step = std::function<std::optional<HttpResponse>(std::string& body)>;

  class Call final : public HttpCall {
   public:
    Call(Http& test, Step step, std::string_view body) : test_(test), step_(step), body_(body) {}
    ~Call() override { test_.ended_.release(); }
    std::optional<HttpResponse> Next() override { return step_(body_); }

   private:
    Http& test_;
    Step step_;
    std::string body_;
  };

  HttpPostHandler Route(const Step& step) {
    return [this, step](std::string_view body, const Caller&, const HttpCall::Wake&) {
      return std::make_unique<Call>(*this, step, body);
    };
  }
};

TEST_F(Http, RoutesByPathAndMethod) {
  Start();
  EXPECT_THAT(HttpGet(port_, "/hello?x=1"), AllOf(StartsWith("HTTP/1.1 200"), EndsWith("\r\nhi")));
  EXPECT_THAT(HttpGet(port_, "/below/a%2Fb/%c3%A9%zz%4"), EndsWith("\r\na/b/é%zz%4"));
  EXPECT_THAT(HttpGet(port_, "/other"), AllOf(StartsWith("HTTP/1.1 404"), HasSubstr("/hello")));
  EXPECT_THAT(HttpExchange(port_, "HEAD /hello HTTP/1.0\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.0 200"), HasSubstr("Length: 2"), EndsWith("\r\n\r\n")));
  EXPECT_THAT(HttpExchange(port_, "POST /hello HTTP/1.0\r\nContent-Length: 1\r\n\r\nx"),
              AllOf(StartsWith("HTTP/1.0 405"), HasSubstr("Allow: GET, HEAD")));
  EXPECT_THAT(HttpGet(port_, "/whole"),
              AllOf(StartsWith("HTTP/1.1 405"), HasSubstr("Allow: POST")));
}

TEST_F(Http, AnswersSeveralRequestsOnOneConnectionInOrder) {
  Start();
  Connection connection(port_);
  connection.Send(PostRequest("/bytes", "one") + "GET /other HTTP/1.1\r\n\r\n" +
                  PostRequest("/whole", "two") +
                  "GET /hello HTTP/1.1\r\nConnection: close\r\n\r\n");
  EXPECT_EQ(connection.ReadReply().body, "one");
  EXPECT_EQ(connection.ReadReply().status, 404);
  EXPECT_EQ(connection.ReadReply().body, "two");
  EXPECT_THAT(connection.ReadToEnd(), EndsWith("\r\nhi"));
}

TEST_F(Http, StreamsInChunksOrForHttp10UntilItCloses) {
  Start();
  EXPECT_THAT(
      HttpExchange(port_,
                   "POST /bytes HTTP/1.1\r\nConnection: close\r\nContent-Length: 2\r\n\r\nab"),
      AllOf(HasSubstr("Encoding: chunked"), EndsWith("\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n")));
  EXPECT_THAT(
      HttpExchange(port_,
                   "POST /bytes HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nab"),
      EndsWith("\r\n\r\nab"));
}

TEST_F(Http, ReadsAChunkedBodyThatArrivesByteByByte) {
  Start();
  Connection connection(port_);
  for (const char byte : std::string("POST /whole HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
                                     "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")) {
    connection.Send({&byte, 1});
    std::this_thread::sleep_for(milliseconds(1));
  }
  EXPECT_EQ(connection.ReadReply().body, "abc");
}

TEST_F(Http, AsksForABodyOnlyIfItWouldTakeIt) {
  Start({.body_bytes = 3});
  const std::string head = "POST /whole HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: ";
  Connection connection(port_);
  connection.Send(head + "3\r\n\r\n");
  EXPECT_EQ(connection.ReadHead(), "HTTP/1.1 100 Continue\r\n\r\n");
  connection.Send("abc");
  EXPECT_EQ(connection.ReadReply().body, "abc");
  connection.Send(head + "4\r\n\r\n");
  EXPECT_THAT(connection.ReadToEnd(), StartsWith("HTTP/1.1 413"));
}

TEST_F(Http, RefusesWhatIsMalformed) {
  Start();
  EXPECT_THAT(HttpExchange(port_, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("gRPC")));
  for (const std::string rest :
       {"Content-Length: -1\r\n\r\n", "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "Transfer-Encoding: gzip\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nx\r\n",
        "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"}) {
    EXPECT_THAT(HttpExchange(port_, "POST /whole HTTP/1.1\r\n" + rest), StartsWith("HTTP/1.1 400"))
        << rest;
  }
}

TEST_F(Http, LimitsHeaders) {
  Start();
  const auto with_bytes = [&](size_t bytes) {
    std::string head = "GET /hello HTTP/1.0\r\n";
    while (head.size() + 100 < bytes) head += "Field: value\r\n";
    head += "X: ";
    return HttpExchange(port_, head + std::string(bytes - head.size() - 4, 'x') + "\r\n\r\n");
  };
  EXPECT_THAT(with_bytes(16384), StartsWith("HTTP/1.0 200"));
  EXPECT_THAT(with_bytes(16385), AllOf(StartsWith("HTTP/1.1 431"), HasSubstr("16384")));
  // Lines that never end are refused too.
  for (const std::string start : {"GET /", "GET /hello HTTP/1.1\r\nX: ",
                                  "POST /whole HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;"}) {
    EXPECT_THAT(HttpExchange(port_, start + std::string(100'000, 'x')), StartsWith("HTTP/1.1 431"));
  }
}

TEST_F(Http, LimitsABody) {
  Start();
  const std::string largest(32 << 20, 'x');
  Connection connection(port_);
  connection.Send(PostRequest("/whole", largest));
  EXPECT_TRUE(connection.ReadReply().body == largest);

  const auto too_large = AllOf(StartsWith("HTTP/1.1 413"), HasSubstr("33554432"));
  const std::string post = "POST /whole HTTP/1.1\r\n";
  // Before the body is sent, and also for a caller that sends it all before reading.
  EXPECT_THAT(HttpExchange(port_, post + "Content-Length: 33554433\r\n\r\n"), too_large);
  EXPECT_THAT(HttpExchange(port_, PostRequest("/whole", largest + "x")), too_large);
  EXPECT_THAT(HttpExchange(port_, post + "Transfer-Encoding: chunked\r\n\r\n2000000\r\n" + largest +
                                      "\r\n1\r\nx"),
              too_large);
}

TEST_F(Http, LimitsTheBodiesThatItHoldsTogether) {
  Start({.buffered_bytes = 100});
  const auto await_status = [&](int status) {
    for (int attempt = 0; attempt < 5000; ++attempt) {
      Connection connection(port_);
      connection.Send(PostRequest("/whole", std::string(60, 'x')));
      if (connection.ReadReply().status == status) return true;
      std::this_thread::sleep_for(milliseconds(10));
    }
    return false;
  };
  {
    Connection unfinished(port_);
    // The answer to the GET shows that the server has read the part of the body behind it.
    unfinished.Send(
        "GET /hello HTTP/1.1\r\n\r\nPOST /whole HTTP/1.1\r\nContent-Length: 90\r\n\r\n" +
        std::string(60, 'x'));
    unfinished.ReadReply();
    EXPECT_TRUE(await_status(429));
    EXPECT_THAT(HttpGet(port_, "/hello"), StartsWith("HTTP/1.1 200"));
  }
  for (int round = 0; round < 3; ++round) EXPECT_TRUE(await_status(200));
}

TEST_F(Http, ClosesAConnectionThatIsSilentOrUnfinished) {
  Start({.timeout = milliseconds(200)});
  EXPECT_EQ(Connection(port_).ReadToEnd(), "");
  EXPECT_EQ(HttpExchange(port_, "GET /hello HTTP/1.1\r\n"), "");
  EXPECT_EQ(HttpExchange(port_, "POST /whole HTTP/1.1\r\nContent-Length: 2\r\n\r\nx"), "");
  EXPECT_THAT(HttpExchange(port_, PostRequest("/whole", "kept alive")), EndsWith("kept alive"));
}

TEST_F(Http, ACallMayTakeLongerThanTheTimeoutAndEndsWithItsConnection) {
  Start({.timeout = milliseconds(200)});
  {
    Connection connection(port_);
    connection.Send(PostRequest("/open", "first"));
    connection.ReadThrough("first");
    EXPECT_FALSE(ended_.try_acquire_for(milliseconds(600)));
    // The server still has to notice that the caller leaves.
    connection.Send(PostRequest("/whole", std::string(100'000, 'x')));
  }
  EXPECT_TRUE(AwaitEndOfCall());
}

TEST_F(Http, AReaderThatStallsHoldsItsCallBackAndIsDropped) {
  Start({.timeout = milliseconds(500)});
  Connection connection(port_);
  connection.Send(PostRequest("/endless", std::string(1 << 20, 'x')));
  EXPECT_TRUE(AwaitEndOfCall());
  EXPECT_LT(parts_, 64);  // What the kernel buffers.
}

TEST_F(Http, IdleConnectionsDoNotLockOutAProbe) {
  Start({.connections = 2});
  Connection oldest(port_);
  const Connection newer(port_);
  EXPECT_THAT(HttpGet(port_, "/hello"), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(oldest.ReadToEnd(), "");
}

TEST_F(Http, CallsDoNotLockOutAProbeAndAreNotClosedForOne) {
  Start({.connections = 8});
  std::deque<Connection> calls;
  for (int i = 0; i < 8; ++i) {
    calls.emplace_back(port_).Send(PostRequest("/open", "x"));
    EXPECT_THAT(calls.back().ReadHead(), StartsWith(i < 7 ? "HTTP/1.1 200" : "HTTP/1.1 429"));
  }
  EXPECT_THAT(HttpGet(port_, "/hello"), StartsWith("HTTP/1.1 200"));
  EXPECT_FALSE(ended_.try_acquire());
  server_.reset();
  for (int i = 0; i < 7; ++i) EXPECT_TRUE(ended_.try_acquire());
}

}  // namespace
}  // namespace nibble::test
