#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace nibble::test {

// The Hub's protocol for one model, owner/model, on loopback. Like the real Hub it redirects small
// files within its own host, and *.safetensors to storage elsewhere: here, a second port.
class MockHub {
 public:
  using Files = std::map<std::string, std::string>;

  struct Request {
    bool IsListing() const { return path.starts_with("/api/models/"); }
    bool Fetches(const std::string& name) const;  // Is the last hop of that file's GET.

    bool to_storage = false;
    std::string method, path, authorization, range;
  };
  struct Reply {
    int code = 200;
    std::map<std::string, std::string> headers;
    std::string body;
    size_t cut_after = std::string::npos;  // Bytes of the body, after which the connection ends.
    bool hang = false;                     // Before it ends, wait for the client to leave.
  };
  // Sees each reply before it is sent, on the server's thread, and may spoil it.
  using Tamper = std::function<void(const Request&, Reply&)>;

  MockHub();
  ~MockHub();

  std::string endpoint() const { return UrlOf(hub_); }

  // Makes a commit and points a revision at it. Returns the commit.
  std::string Commit(const Files& files, const std::string& revision = "main");
  void SetTamper(Tamper tamper);
  // Those since the last call.
  std::vector<Request> TakeRequests();

  static std::string Etag(const std::string& name, const std::string& content);

 private:
  static std::string UrlOf(int listener);
  void Serve(int listener);
  void Converse(int connection, bool to_storage);
  Reply Answer(const Request& request) const;
  Reply List(const std::string& revision) const;

  const int hub_;
  const int storage_;
  std::mutex mutex_;
  std::map<std::string, Files> commits_;
  std::map<std::string, std::string> commit_of_revision_;
  Tamper tamper_;
  std::vector<Request> requests_;
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace nibble::test
