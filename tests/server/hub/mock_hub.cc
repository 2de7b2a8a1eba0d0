#include "tests/server/hub/mock_hub.h"

#include <netinet/in.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/check.h"

namespace nibble::test {
namespace {

int Listen() {
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  NIBBLE_CHECK(bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  NIBBLE_CHECK(listen(listener, 16) == 0);
  return listener;
}

std::string Digest(const EVP_MD* kind, const std::string& bytes) {
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned int size = 0;
  NIBBLE_CHECK(EVP_Digest(bytes.data(), bytes.size(), digest, &size, kind, nullptr) == 1);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), size});
}

MockHub::Request ParseRequest(const std::string& head) {
  const std::vector<std::string> words = absl::StrSplit(head, ' ');
  MockHub::Request request{.method = words[0], .path = words[1]};
  for (absl::string_view line : absl::StrSplit(head, "\r\n")) {
    if (absl::ConsumePrefix(&line, "Authorization: ")) request.authorization = std::string(line);
    if (absl::ConsumePrefix(&line, "Range: bytes=")) request.range = std::string(line);
  }
  return request;
}

MockHub::Reply Error(int code, const char* kind) { return {code, {{"X-Error-Code", kind}}}; }

}  // namespace

bool MockHub::Request::Fetches(const std::string& name) const {
  return method == "GET" && path.starts_with("/content/") && path.ends_with("/" + name);
}

MockHub::MockHub() : hub_(Listen()), storage_(Listen()) {
  // A test may fork next. A thread that is still starting can hold the allocator's lock, which the
  // child would then wait for for ever.
  for (const int listener : {hub_, storage_}) {
    std::promise<void> started;
    std::future<void> ready = started.get_future();
    threads_.emplace_back([this, listener, started = std::move(started)]() mutable {
      started.set_value();
      Serve(listener);
    });
    ready.wait();
  }
}

MockHub::~MockHub() {
  for (const int listener : {hub_, storage_}) shutdown(listener, SHUT_RDWR);
  threads_.clear();
  for (const int listener : {hub_, storage_}) close(listener);
}

std::string MockHub::UrlOf(int listener) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size);
  return absl::StrCat("http://127.0.0.1:", ntohs(address.sin_port));
}

std::string MockHub::Etag(const std::string& name, const std::string& content) {
  if (name.ends_with(".safetensors")) return Digest(EVP_sha256(), content);
  return Digest(EVP_sha1(), absl::StrCat("blob ", content.size()) + '\0' + content);
}

std::string MockHub::Commit(const Files& files, const std::string& revision) {
  const std::lock_guard lock(mutex_);
  const std::string commit = Digest(EVP_sha1(), absl::StrCat(commits_.size()));
  commits_[commit] = files;
  commit_of_revision_[commit] = commit;
  commit_of_revision_[absl::StrReplaceAll(revision, {{"/", "%2F"}})] = commit;
  return commit;
}

void MockHub::SetTamper(Tamper tamper) {
  const std::lock_guard lock(mutex_);
  tamper_ = std::move(tamper);
}

std::vector<MockHub::Request> MockHub::TakeRequests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockHub::Serve(int listener) {
  for (int connection;
       (connection = TEMP_FAILURE_RETRY(accept(listener, nullptr, nullptr))) >= 0;) {
    Converse(connection, listener == storage_);
    shutdown(connection, SHUT_RDWR);
    close(connection);
  }
}

void MockHub::Converse(int connection, bool to_storage) {
  std::string head;
  char byte = 0;
  while (!head.ends_with("\r\n\r\n")) {
    if (TEMP_FAILURE_RETRY(read(connection, &byte, 1)) != 1) return;
    head += byte;
  }
  Request request = ParseRequest(head);
  request.to_storage = to_storage;
  Reply reply;
  {
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
    reply = Answer(request);
    if (tamper_) tamper_(request, reply);
  }
  reply.headers.emplace("Content-Length", absl::StrCat(reply.body.size()));
  std::string bytes = absl::StrCat("HTTP/1.1 ", reply.code, " Mock\r\nConnection: close\r\n");
  for (const auto& [name, value] : reply.headers)
    absl::StrAppend(&bytes, name, ": ", value, "\r\n");
  bytes += "\r\n";
  if (request.method == "GET") bytes += reply.body.substr(0, reply.cut_after);
  send(connection, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  while (reply.hang && read(connection, &byte, 1) > 0) {
  }
}

MockHub::Reply MockHub::List(const std::string& revision) const {
  if (!commit_of_revision_.contains(revision)) return Error(404, "RevisionNotFound");
  const std::string& commit = commit_of_revision_.at(revision);
  std::string body = absl::StrCat(R"({"sha":")", commit, R"(","siblings":[{"rfilename":"README"})");
  for (const auto& [name, content] : commits_.at(commit)) {
    absl::StrAppend(&body, R"(,{"rfilename":")", name, R"("})");
  }
  return {.body = body + "]}"};
}

MockHub::Reply MockHub::Answer(const Request& request) const {
  absl::string_view rest = request.path;
  if (absl::ConsumePrefix(&rest, "/api/models/owner/model/revision/")) {
    return List(std::string(rest));
  }
  const bool first_hop = absl::ConsumePrefix(&rest, "/owner/model/resolve/");
  if (!first_hop && !absl::ConsumePrefix(&rest, "/content/")) return Error(401, "RepoNotFound");

  const std::pair<std::string, std::string> place = absl::StrSplit(rest, absl::MaxSplits('/', 1));
  const std::string name = absl::StrReplaceAll(place.second, {{"%20", " "}});
  const Files& files = commits_.at(place.first);
  if (!files.contains(name)) return Error(404, "EntryNotFound");
  const std::string& content = files.at(name);
  const std::string etag = absl::StrCat("\"", Etag(name, content), "\"");

  const std::string location = absl::StrCat("/content/", rest);
  if (first_hop && !name.ends_with(".safetensors")) return {307, {{"Location", location}}, "Moved"};
  if (first_hop) {
    return {302,
            {{"Location", UrlOf(storage_) + location},
             {"X-Linked-ETag", etag},
             {"X-Linked-Size", absl::StrCat(content.size())}},
            "Moved"};
  }
  if (request.range.empty()) {
    return {200, {{"ETag", request.to_storage ? "\"not-a-hash\"" : "W/" + etag}}, content};
  }
  const size_t first = std::stoul(request.range);
  if (first >= content.size()) return {416};
  const std::string last = request.range.substr(request.range.find('-') + 1);
  const size_t end = last.empty() ? content.size() : std::min(content.size(), std::stoul(last) + 1);
  const std::string range = absl::StrCat(first, "-", end - 1, "/", content.size());
  return {206, {{"Content-Range", "bytes " + range}}, content.substr(first, end - first)};
}

}  // namespace nibble::test
