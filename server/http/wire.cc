#include "server/http/wire.h"

#include <charconv>
#include <utility>

// After <utility>, which Asio 1.74 uses without including it.
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/status.h"

namespace nibble {
namespace {

namespace http = boost::beast::http;

std::string DecodedPath(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t at = 0; at < target.size(); ++at) {
    const char* digits = target.data() + at + 1;
    uint8_t byte = 0;
    const bool escaped = target[at] == '%' && at + 2 < target.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    path += escaped ? static_cast<char>(byte) : target[at];
    if (escaped) at += 2;
  }
  return path;
}

}  // namespace

struct RequestReader::Parser : http::request_parser<http::string_body> {
  explicit Parser(const HttpLimits& limits) {
    header_limit(limits.header_bytes);
    body_limit(limits.body_bytes);
  }

  std::string Path() const { return DecodedPath({get().target().data(), get().target().size()}); }

  std::string Authorization() const {
    const std::string authorization(get()[http::field::authorization]), key(get()["x-api-key"]);
    return authorization.empty() && !key.empty() ? "Bearer " + key : authorization;
  }

  RequestHead Head() const {
    const auto& request = get();
    const bool waits = boost::beast::iequals(request[http::field::expect], "100-continue");
    return {.method = std::string(request.method_string()),
            .path = Path(),
            .authorization = Authorization(),
            .x_request_id = std::string(request["x-request-id"]),
            .traceparent = std::string(request["traceparent"]),
            .version = static_cast<int>(request.version()),
            .keep_alive = keep_alive(),
            .has_body = !is_done(),
            .expects_continue = waits && !is_done() && request.version() >= 11,
            .browser = Browser()};
  }

  OriginHeaders Browser() const {
    const auto text = [&](http::field field) { return std::string(get()[field]); };
    return {.origin = text(http::field::origin),
            .host = text(http::field::host),
            .request_method = text(http::field::access_control_request_method),
            .request_headers = text(http::field::access_control_request_headers)};
  }

  size_t head_bytes = 0;
};

RequestReader::RequestReader(const HttpLimits& limits)
    : limits_(limits), parser_(std::make_unique<Parser>(limits)) {}

RequestReader::~RequestReader() = default;

RequestReader::Event RequestReader::Read() {
  while (!parser_->is_done()) {
    if (unread_.empty()) return Event::kNeedsMore;
    const bool in_head = !parser_->is_header_done();
    boost::system::error_code error;
    const size_t used = parser_->put(boost::asio::buffer(unread_), error);
    unread_.erase(0, used);
    if (in_head) {
      parser_->head_bytes += used;
      head_.path = parser_->Path();
      head_.x_request_id = std::string(parser_->get()["x-request-id"]);
    }

    // Beast's own limit misses fields that arrive one by one, and the lines of a chunked body.
    const bool needs_more = error == http::error::need_more;
    const size_t line_bytes =
        (in_head ? parser_->head_bytes : 0) + (needs_more ? unread_bytes() : 0);
    if (error == http::error::header_limit || std::cmp_greater(line_bytes, limits_.header_bytes)) {
      return Refuse(431, absl::StrCat("headers are limited to ", limits_.header_bytes, " bytes"));
    }
    if (error == http::error::body_limit) {
      return Refuse(413, absl::StrCat("a body is limited to ", limits_.body_bytes, " bytes"));
    }
    if (needs_more) return Event::kNeedsMore;
    if (error) {
      return Refuse(400, absl::StrCat("not an HTTP/1.1 request (", error.message(),
                                      "); gRPC has a port of its own"));
    }
    if (in_head) {
      // With any other transfer coding, Beast would parse the body as the next request.
      if (parser_->get().count(http::field::transfer_encoding) > 0 && !parser_->chunked()) {
        return Refuse(400, "Transfer-Encoding must be chunked");
      }
      head_ = parser_->Head();
      return Event::kHead;
    }
  }
  return Event::kComplete;
}

std::string RequestReader::Finish() {
  return std::exchange(parser_, std::make_unique<Parser>(limits_))->release().body();
}

int64_t RequestReader::body_bytes() const { return std::ssize(parser_->get().body()); }

RequestReader::Event RequestReader::Refuse(int status, std::string message) {
  refusal_ = {status, std::move(message), parser_->Browser().origin};
  return Event::kRefused;
}

std::string ResponseWriter::Frame(const HttpResponse& part, const std::string& request_id) {
  std::string bytes = std::exchange(started_, true) ? "" : Head(part, request_id);
  if (head_only_) return bytes;
  if (!chunked_) return bytes += part.body;
  if (!part.body.empty()) {
    absl::StrAppend(&bytes, absl::Hex(part.body.size()), "\r\n", part.body, "\r\n");
  }
  if (!part.more) bytes += "0\r\n\r\n";
  return bytes;
}

std::string ResponseWriter::Head(const HttpResponse& response, const std::string& request_id) {
  chunked_ = response.more && version_ >= 11;
  if (response.more && !chunked_) keep_alive_ = false;

  http::response<http::string_body> head(http::int_to_status(response.status), version_);
  if (!request_id.empty()) head.set("x-request-id", request_id);
  head.set(http::field::content_type, response.content_type);
  for (const auto& [name, value] : response.headers) head.set(name, value);
  head.keep_alive(keep_alive_);
  for (const auto& [name, value] : cors_headers_) head.set(name, value);
  if (chunked_) head.chunked(true);
  if (!response.more) head.content_length(response.body.size());

  const http::fields::writer writer(head, head.version(), head.result_int());
  return boost::beast::buffers_to_string(writer.get());
}

}  // namespace nibble
