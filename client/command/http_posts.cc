#include "client/command/http_posts.h"

#include <curl/curl.h>

#include <array>
#include <map>
#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

constexpr long kConnectSeconds = 10;

struct Transfer {
  std::unique_ptr<CURL, void (*)(CURL*)> curl{curl_easy_init(), curl_easy_cleanup};
  std::array<char, CURL_ERROR_SIZE> error{};
  HttpPosts::Reply reply;
};

size_t AppendBody(char* bytes, size_t /*one*/, size_t count, void* body) {
  static_cast<std::string*>(body)->append(bytes, count);
  return count;
}

// libcurl gets the files' names, since its GnuTLS build cannot take their texts.
void SetTlsFiles(CURL* curl, const ConnectionFlags& files) {
  if (!files.tls_ca.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, files.tls_ca.c_str());
    curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);  // They replace the system's authorities.
  }
  if (!files.tls_cert.empty()) {
    curl_easy_setopt(curl, CURLOPT_SSLCERT, files.tls_cert.c_str());
    curl_easy_setopt(curl, CURLOPT_SSLKEY, files.tls_key.c_str());
  }
}

absl::Status TransferStatus(CURLcode code, const Transfer& transfer) {
  const char* message =
      transfer.error[0] != '\0' ? transfer.error.data() : curl_easy_strerror(code);
  switch (code) {
    case CURLE_OK:
      return absl::OkStatus();
    case CURLE_OPERATION_TIMEDOUT: {
      long sent_bytes = 0;
      curl_easy_getinfo(transfer.curl.get(), CURLINFO_REQUEST_SIZE, &sent_bytes);
      return sent_bytes > 0 ? absl::DeadlineExceededError(message)
                            : absl::UnavailableError(message);
    }
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_SSL_CONNECT_ERROR:
      return absl::UnavailableError(message);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_WEIRD_SERVER_REPLY:
      return absl::FailedPreconditionError(
          absl::StrCat(message, "; check that --url is nibble-server's HTTP port"));
    default:
      return absl::FailedPreconditionError(message);
  }
}

HttpPosts::Reply Finish(CURLcode code, Transfer& transfer) {
  HttpPosts::Reply& reply = transfer.reply;
  reply.transfer = TransferStatus(code, transfer);
  long status = 0;
  curl_easy_getinfo(transfer.curl.get(), CURLINFO_RESPONSE_CODE, &status);
  reply.status = static_cast<int>(status);
  curl_header* id = nullptr;
  if (curl_easy_header(transfer.curl.get(), "x-request-id", 0, CURLH_HEADER, -1, &id) ==
      CURLHE_OK) {
    reply.request_id = id->value;
  }
  return std::move(reply);
}

}  // namespace

struct HttpPosts::State {
  std::string url;
  ConnectionFlags files;
  absl::Duration timeout;
  CURLM* multi = nullptr;
  curl_slist* headers = nullptr;
  std::map<CURL*, Transfer> transfers;
};

HttpPosts::HttpPosts(std::string url, const std::string& api_key, ConnectionFlags files,
                     absl::Duration timeout)
    : state_(new State{std::move(url), std::move(files), timeout}) {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  state_->multi = curl_multi_init();
  NIBBLE_CHECK(initialized == CURLE_OK && state_->multi != nullptr);
  state_->headers = curl_slist_append(nullptr, "Content-Type: application/json");
  if (!api_key.empty()) {
    state_->headers =
        curl_slist_append(state_->headers, ("Authorization: Bearer " + api_key).c_str());
  }
}

HttpPosts::~HttpPosts() {
  for (const auto& [curl, transfer] : state_->transfers)
    curl_multi_remove_handle(state_->multi, curl);
  state_->transfers.clear();
  curl_multi_cleanup(state_->multi);
  curl_slist_free_all(state_->headers);
}

void HttpPosts::Start(size_t tag, const std::string& path, const std::string& body) {
  Transfer created{.reply = {.tag = tag}};
  CURL* curl = created.curl.get();
  NIBBLE_CHECK(curl != nullptr);
  Transfer& transfer = state_->transfers.emplace(curl, std::move(created)).first->second;
  curl_easy_setopt(curl, CURLOPT_URL, (state_->url + path).c_str());
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, state_->headers);
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.data());
  curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, AppendBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer.reply.body);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer.error.data());
  curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  if (state_->timeout != absl::InfiniteDuration()) {
    const long milliseconds = absl::ToInt64Milliseconds(state_->timeout);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, milliseconds);
  }
  SetTlsFiles(curl, state_->files);
  NIBBLE_CHECK(curl_multi_add_handle(state_->multi, curl) == CURLM_OK);
}

size_t HttpPosts::in_flight() const { return state_->transfers.size(); }

std::vector<HttpPosts::Reply> HttpPosts::Wait(absl::Duration longest) {
  int count = 0;
  curl_multi_poll(state_->multi, nullptr, 0, static_cast<int>(absl::ToInt64Milliseconds(longest)),
                  nullptr);
  curl_multi_perform(state_->multi, &count);
  std::vector<Reply> replies;
  while (const CURLMsg* message = curl_multi_info_read(state_->multi, &count)) {
    CURL* curl = message->easy_handle;
    replies.push_back(Finish(message->data.result, state_->transfers.at(curl)));
    curl_multi_remove_handle(state_->multi, curl);
    state_->transfers.erase(curl);
  }
  return replies;
}

}  // namespace nibble
