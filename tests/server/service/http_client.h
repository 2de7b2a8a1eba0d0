#pragma once

#include <string>
#include <string_view>

namespace nibble::test {

// A TCP connection to a port of 127.0.0.1, for sending HTTP both good and bad.
class Connection {
 public:
  explicit Connection(int port);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  void Send(std::string_view bytes);
  // All that comes until the server closes. Fails the test if that takes a minute.
  std::string ReadToEnd();

 private:
  int socket_;
};

// The whole response, status line and headers included.
std::string HttpExchange(int port, std::string_view request);
std::string HttpGet(int port, const std::string& path);

}  // namespace nibble::test
