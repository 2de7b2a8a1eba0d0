// Parses HTTP/1.1 requests and frames responses. It does no I/O.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/http/service.h"

namespace nibble {

inline constexpr char kHttpContinue[] = "HTTP/1.1 100 Continue\r\n\r\n";

struct RequestHead {
  std::string method;
  std::string path;           // Without its query and its percent-encoding.
  std::string authorization;  // An x-api-key header counts as a bearer token, if there is none.
  std::string x_request_id, traceparent;
  int version = 11;
  bool keep_alive = false;
  bool has_body = false;
  bool expects_continue = false;
  OriginHeaders browser;
};

// Reads the requests of one connection from its bytes, which may arrive in pieces of any size.
class RequestReader {
 public:
  enum class Event { kNeedsMore, kHead, kComplete, kRefused };
  struct Refusal {
    int status = 0;
    std::string message;
    std::string origin;  // The request's Origin header, if it was read that far.
  };

  explicit RequestReader(const HttpLimits& limits);
  ~RequestReader();

  void Append(std::string_view bytes) { unread_ += bytes; }
  size_t unread_bytes() const { return unread_.size(); }

  // Each request gives kHead and then kComplete. Nothing can follow kRefused.
  Event Read();
  // Goes on to the next request. Returns the body of this one.
  std::string Finish();

  // Valid from kHead until the next request is read. A head that was refused has at most its path
  // and its x_request_id.
  const RequestHead& head() const { return head_; }
  int64_t body_bytes() const;  // Of the body that has arrived so far.
  const Refusal& refusal() const { return refusal_; }

 private:
  struct Parser;

  Event Refuse(int status, std::string message);

  const HttpLimits& limits_;
  std::unique_ptr<Parser> parser_;
  std::string unread_;
  RequestHead head_;
  Refusal refusal_;
};

// Frames the parts of one response. A body that comes in several is chunked, or for HTTP/1.0 ends
// with the connection.
class ResponseWriter {
 public:
  ResponseWriter() = default;
  explicit ResponseWriter(const RequestHead& request)
      : version_(request.version),
        keep_alive_(request.keep_alive),
        head_only_(request.method == "HEAD") {}

  // The first part gets `request_id` as its x-request-id, unless that is empty.
  std::string Frame(const HttpResponse& part, const std::string& request_id);

  bool keep_alive() const { return keep_alive_; }
  void CloseAfterwards() { keep_alive_ = false; }
  // These go beside the headers of the first part.
  void SetCorsHeaders(OriginPolicy::Headers headers) { cors_headers_ = std::move(headers); }

 private:
  std::string Head(const HttpResponse& response, const std::string& request_id);

  int version_ = 11;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool started_ = false;
  bool chunked_ = false;
  OriginPolicy::Headers cors_headers_;
};

}  // namespace nibble
