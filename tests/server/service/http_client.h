#pragma once

#include <string>
#include <string_view>

namespace nibble::test {

struct HttpReply {
  int status = 0;
  std::string head;
  std::string body;  // Without the framing of its chunks.
};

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
  // What comes up to the end of `text`. Fails the test if it never does.
  std::string ReadThrough(std::string_view text);
  // One response, which must have a length or chunks.
  HttpReply ReadReply();
  // The same in pieces. The last chunk is empty.
  std::string ReadHead() { return ReadThrough("\r\n\r\n"); }
  std::string ReadChunk();

 private:
  bool Receive();
  std::string ReadBytes(size_t count);

  int socket_;
  std::string unread_;
};

// The whole response, status line and headers included.
std::string HttpExchange(int port, std::string_view request);
std::string HttpGet(int port, const std::string& path);
// The bytes of a request that leaves its connection open.
std::string PostRequest(const std::string& path, const std::string& body);

}  // namespace nibble::test
