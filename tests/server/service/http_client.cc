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

bool Connection::Receive() {
  char buffer[4096];
  const ssize_t size = recv(socket_, buffer, sizeof(buffer), 0);
  EXPECT_GE(size, 0) << "the connection was reset, or stayed silent";
  if (size > 0) unread_.append(buffer, size);
  return size > 0;
}

std::string Connection::ReadBytes(size_t count) {
  while (unread_.size() < count && Receive()) continue;
  std::string bytes = unread_.substr(0, count);
  EXPECT_EQ(bytes.size(), count);
  unread_.erase(0, count);
  return bytes;
}

std::string Connection::ReadToEnd() {
  while (Receive()) continue;
  return ReadBytes(unread_.size());
}

std::string Connection::ReadThrough(std::string_view text) {
  while (unread_.find(text) == unread_.npos) {
    if (Receive()) continue;
    ADD_FAILURE() << "the connection ended with: " << unread_;
    return "";
  }
  return ReadBytes(unread_.find(text) + text.size());
}

std::string Connection::ReadChunk() {
  std::string chunk = ReadBytes(std::stoul(ReadThrough("\r\n"), nullptr, 16));
  EXPECT_EQ(ReadBytes(2), "\r\n");
  return chunk;
}

HttpReply Connection::ReadReply() {
  constexpr std::string_view kLength = "Content-Length: ";
  HttpReply reply{.head = ReadHead()};
  reply.status = std::stoi(reply.head.substr(reply.head.find(' ')));
  if (const size_t at = reply.head.find(kLength); at != reply.head.npos) {
    reply.body = ReadBytes(std::stoul(reply.head.substr(at + kLength.size())));
  } else {
    for (std::string chunk; !(chunk = ReadChunk()).empty();) reply.body += chunk;
  }
  return reply;
}

std::string HttpExchange(int port, std::string_view request) {
  Connection connection(port);
  connection.Send(request);
  return connection.ReadToEnd();
}

std::string HttpGet(int port, const std::string& path) {
  return HttpExchange(port, "GET " + path + " HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n");
}

std::string PostRequest(const std::string& path, const std::string& body) {
  return "POST " + path + " HTTP/1.1\r\nHost: x\r\nContent-Length: " + std::to_string(body.size()) +
         "\r\n\r\n" + body;
}

}  // namespace nibble::test
