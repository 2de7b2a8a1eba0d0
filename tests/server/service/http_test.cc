#include <memory>
#include <string>

#include "server/http/http_server.h"
#include "tests/server/service/http_client.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::unique_ptr<HttpServer> StartServer(const HttpLimits& limits = {}) {
  const HttpRoutes routes{{"/hello", [] { return HttpResponse{200, "hi"}; }}};
  return HttpServer::Start("127.0.0.1", 0, routes, limits).value();
}

TEST(Http, RoutesByPathAndMethod) {
  const auto server = StartServer();
  const int port = server->port();
  EXPECT_THAT(HttpGet(port, "/hello?x=1"), AllOf(StartsWith("HTTP/1.1 200"), EndsWith("\r\nhi")));
  EXPECT_THAT(HttpGet(port, "/other"), AllOf(StartsWith("HTTP/1.1 404"), HasSubstr("/hello")));
  EXPECT_THAT(HttpExchange(port, "HEAD /hello HTTP/1.0\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.0 200"), HasSubstr("Length: 2"), EndsWith("\r\n\r\n")));
  EXPECT_THAT(HttpExchange(port, "POST /hello HTTP/1.0\r\nContent-Length: 1\r\n\r\nx"),
              AllOf(StartsWith("HTTP/1.0 405"), HasSubstr("Allow: GET, HEAD")));
}

TEST(Http, AnswersSeveralRequestsOnOneConnection) {
  const auto server = StartServer();
  EXPECT_THAT(HttpExchange(server->port(),
                           "GET /hello HTTP/1.1\r\n\r\n"
                           "GET /other HTTP/1.1\r\nConnection: close\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.1 200"), HasSubstr("hiHTTP/1.1 404")));
}

TEST(Http, RefusesWhatIsMalformedOrTooLarge) {
  const auto server = StartServer();
  const int port = server->port();
  const std::string large(100'000, 'x');
  EXPECT_THAT(HttpExchange(port, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("gRPC")));
  EXPECT_THAT(HttpExchange(port, "GET /hello HTTP/1.1\r\nX: " + large + "\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.1 431"), HasSubstr("16384")));
  EXPECT_THAT(HttpExchange(port, "POST /hello HTTP/1.1\r\nContent-Length: 100000\r\n\r\n" + large),
              AllOf(StartsWith("HTTP/1.1 413"), HasSubstr("16384")));
  EXPECT_THAT(HttpGet(port, "/hello"), StartsWith("HTTP/1.1 200"));
}

TEST(Http, ClosesASilentConnection) {
  const auto server = StartServer({.timeout = std::chrono::milliseconds(20)});
  EXPECT_EQ(Connection(server->port()).ReadToEnd(), "");
}

TEST(Http, IdleConnectionsDoNotLockOutAProbe) {
  const auto server = StartServer({.connections = 2});
  Connection oldest(server->port());
  const Connection newer(server->port());
  EXPECT_THAT(HttpGet(server->port(), "/hello"), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(oldest.ReadToEnd(), "");
}

}  // namespace
}  // namespace nibble::test
