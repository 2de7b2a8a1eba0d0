#include "server/hub/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/check.h"

namespace nibble {
namespace {

constexpr int kMaxRedirects = 10;
constexpr std::chrono::seconds kMaxConnectTime{30};

CURL* NewCurl() {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* curl = curl_easy_init();
  NIBBLE_CHECK(initialized == CURLE_OK && curl != nullptr);
  return curl;
}

std::string OriginOf(const std::string& url) {
  const size_t scheme_end = url.find("://");
  return url.substr(0, url.find('/', scheme_end == url.npos ? 0 : scheme_end + 3)) + "/";
}

struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  HttpReply reply;
  absl::Status body_status;
};

size_t OnHeader(char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const absl::string_view line(data, size);
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.code);
  if (absl::StartsWith(line, "HTTP/")) {
    transfer.reply.headers.clear();  // A proxy's reply may have come first.
  } else {
    const std::pair<absl::string_view, absl::string_view> header =
        absl::StrSplit(line, absl::MaxSplits(':', 1));
    transfer.reply.headers[absl::AsciiStrToLower(header.first)] =
        std::string(absl::StripAsciiWhitespace(header.second));
  }
  return size;
}

size_t OnBody(char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  if (!transfer.reply.successful() || size == 0) return size;
  transfer.body_status = transfer.request.on_body(transfer.reply, {data, size});
  return transfer.body_status.ok() ? size : 0;
}

absl::Status TransferError(CURLcode code, const char* detail) {
  const char* cause = *detail != '\0' ? detail : curl_easy_strerror(code);
  switch (code) {
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      return Invalid(cause, "; check HF_ENDPOINT");
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return absl::FailedPreconditionError(absl::StrCat(
          cause, "; install ca-certificates, or set SSL_CERT_FILE to your network's certificates"));
    default:
      return absl::UnavailableError(cause);
  }
}

}  // namespace

std::string HttpReply::Header(const std::string& name) const {
  const auto header = headers.find(name);
  return header == headers.end() ? "" : header->second;
}

HttpClient::HttpClient(const HubSettings& settings)
    : curl_(NewCurl(), curl_easy_cleanup),
      origin_(OriginOf(settings.endpoint)),
      token_(settings.token),
      ca_file_(settings.ca_file) {}

absl::StatusOr<HttpReply> HttpClient::Send(const HttpRequest& request) {
  std::string url = request.url;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    ASSIGN_OR_RETURN(HttpReply reply, SendTo(url, request));
    const char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr || (request.is_answer && request.is_answer(reply))) return reply;
    url = next;
  }
  return absl::FailedPreconditionError("the server redirects without end");
}

absl::StatusOr<HttpReply> HttpClient::SendTo(const std::string& url, const HttpRequest& request) {
  // Sizes and ranges must be those of the file itself, not of a compressed form.
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  const bool sends_token = !token_.empty() && absl::StartsWithIgnoreCase(url, origin_);
  if (sends_token) {
    curl_slist_append(headers.get(), absl::StrCat("Authorization: Bearer ", token_).c_str());
  }
  if (request.first_byte > 0 || request.end_byte > 0) {
    const std::string last = request.end_byte > 0 ? absl::StrCat(request.end_byte - 1) : "";
    curl_slist_append(headers.get(),
                      absl::StrCat("Range: bytes=", request.first_byte, "-", last).c_str());
  }

  CURL* curl = curl_.get();
  Transfer transfer{curl, request, {.token_was_sent = sends_token}};
  char detail[CURL_ERROR_SIZE] = "";
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.on_body ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "nibble");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  if (!ca_file_.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, ca_file_.c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT,
                   static_cast<long>(std::min(request.timeout, kMaxConnectTime).count()));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.timeout.count()));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, OnHeader);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail);
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);

  RETURN_IF_ERROR(transfer.body_status);
  if (code != CURLE_OK) return TransferError(code, detail);
  return std::move(transfer.reply);
}

std::string EscapeForUrl(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free);
  return escaped.get();
}

}  // namespace nibble
