#include "tests/server/service/http_client.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

namespace nibble::test {

Connection::Connection(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  const timeval patience{.tv_sec = 60};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
}

Connection::~Connection() { close(socket_); }

void Connection::Send(std::string_view bytes) {
  EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
}

std::string Connection::ReadToEnd() {
  std::string received;
  char buffer[4096];
  ssize_t size = 0;
  while ((size = recv(socket_, buffer, sizeof(buffer), 0)) > 0) received.append(buffer, size);
  EXPECT_EQ(size, 0) << "the connection was reset, or never closed";
  return received;
}

std::string HttpExchange(int port, std::string_view request) {
  Connection connection(port);
  connection.Send(request);
  return connection.ReadToEnd();
}

std::string HttpGet(int port, const std::string& path) {
  return HttpExchange(port, "GET " + path + " HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n");
}

}  // namespace nibble::test
