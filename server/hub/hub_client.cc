#include "server/hub/hub_client.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/format_bytes.h"
#include "base/json_file.h"
#include "server/hub/progress.h"

namespace nibble {
namespace {

constexpr size_t kMaxListingBytes = 64 << 20;
constexpr int64_t kMaxWaitSeconds = 300;  // The length of the Hub's rate-limit window.

absl::StatusOr<Listing> ParseListing(std::string_view body, const std::string& endpoint) {
  ASSIGN_OR_RETURN(const JsonNode info, JsonNode::Parse(body, "the answer of " + endpoint));
  Listing listing;
  ASSIGN_OR_RETURN(listing.commit, info["sha"].Get<std::string>());
  if (!IsSha1(listing.commit)) return info["sha"].Error("is not a commit");
  if (!info["siblings"].present()) return info["siblings"].Error("is missing");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> files, info["siblings"].Items());
  for (const JsonNode& file : files) {
    ASSIGN_OR_RETURN(std::string name, file["rfilename"].Get<std::string>());
    if (StaysInside(name)) listing.files.push_back(std::move(name));
  }
  return listing;
}

// For a large file the Hub describes the content in its redirect to where that is stored.
bool DescribesContent(const HttpReply& reply) {
  return reply.headers.contains("x-linked-etag") && reply.headers.contains("x-linked-size");
}

absl::StatusOr<RemoteFile> ParseDescription(const HttpReply& reply, const std::string& name) {
  const auto either = [&](const char* preferred, const char* other) {
    return reply.Header(reply.headers.contains(preferred) ? preferred : other);
  };
  const std::string etag = either("x-linked-etag", "etag");
  RemoteFile file{name, absl::StrReplaceAll(absl::StripPrefix(etag, "W/"), {{"\"", ""}})};
  if (!IsSha1(file.hash) && !IsSha256(file.hash)) {
    return Invalid("the server's ETag '", absl::CHexEscape(etag),
                   "' is not a hash, so the file could not be checked. Check HF_ENDPOINT");
  }
  if (!absl::SimpleAtoi(either("x-linked-size", "content-length"), &file.bytes) || file.bytes < 0) {
    return Invalid("the server gives no size, so the file could not be checked. Check HF_ENDPOINT");
  }
  return file;
}

// How long a refusal asks the client to wait. RateLimit lists quotas, such as "api";r=0;t=55, where
// r is the number of requests that remain and t the seconds until the quota is renewed.
std::chrono::seconds RequestedWait(const HttpReply& reply) {
  int64_t wait = 0;
  if (!absl::SimpleAtoi(reply.Header("retry-after"), &wait)) wait = 0;
  const std::string quotas = absl::StrReplaceAll(reply.Header("ratelimit"), {{" ", ""}});
  for (const absl::string_view quota : absl::StrSplit(quotas, ',')) {
    const std::vector<absl::string_view> parameters = absl::StrSplit(quota, ';');
    if (std::ranges::count(parameters, "r=0") == 0) continue;
    for (absl::string_view parameter : parameters) {
      int64_t seconds = 0;
      if (absl::ConsumePrefix(&parameter, "t=") && absl::SimpleAtoi(parameter, &seconds)) {
        wait = std::max(wait, seconds);
      }
    }
  }
  return std::chrono::seconds(std::clamp<int64_t>(wait, 0, kMaxWaitSeconds));
}

// Makes the blob end where the reply's body begins.
absl::Status AlignWithReply(const HttpReply& reply, PartialBlob& blob) {
  if (reply.code != 206) return blob.Clear();  // The server disregarded the range.
  if (reply.Header("content-range").starts_with(absl::StrCat("bytes ", blob.bytes(), "-"))) {
    return absl::OkStatus();
  }
  return absl::OutOfRangeError("the server sent another range than was asked for");
}

}  // namespace

HubClient::HubClient(HubSettings settings, ModelId id)
    : settings_(std::move(settings)), id_(std::move(id)), http_(settings_) {}

absl::StatusOr<Listing> HubClient::List(bool retry) {
  std::string body;
  const HttpRequest request{.url = absl::StrCat(settings_.endpoint, "/api/models/", id_.repository,
                                                "/revision/", EscapeForUrl(id_.revision)),
                            .timeout = settings_.metadata_timeout,
                            .on_body = [&](const HttpReply&, std::string_view bytes) {
                              body += bytes;
                              return body.size() <= kMaxListingBytes
                                         ? absl::OkStatus()
                                         : Invalid("the list of files has no end");
                            }};
  const auto attempt = [&] {
    body.clear();
    return Send(request).status();
  };
  RETURN_IF_ERROR(retry ? Retry(attempt) : attempt());
  listed_ = true;
  return ParseListing(body, settings_.endpoint);
}

absl::StatusOr<RemoteFile> HubClient::Describe(const std::string& commit, const std::string& name) {
  absl::StatusOr<HttpReply> reply;
  RETURN_IF_ERROR(Retry([&] {
    reply = Send({.url = FileUrl(commit, name),
                  .timeout = settings_.metadata_timeout,
                  .is_answer = DescribesContent});
    return reply.status();
  }));
  return ParseDescription(*reply, name);
}

absl::StatusOr<std::string> HubClient::ReadRange(const std::string& commit, const std::string& name,
                                                 int64_t first, int64_t count) {
  std::string range;
  int64_t skipped = 0;
  const auto on_body = [&](const HttpReply& reply, std::string_view bytes) {
    // A server may disregard the range, and send the whole file.
    if (reply.code != 206) {
      const int64_t before = std::min(first - skipped, std::ssize(bytes));
      bytes.remove_prefix(before);
      skipped += before;
    }
    range += bytes;
    return std::ssize(range) > count ? absl::CancelledError() : absl::OkStatus();
  };
  RETURN_IF_ERROR(Retry([&] {
    range.clear();
    skipped = 0;
    const absl::Status status = Send({.url = FileUrl(commit, name),
                                      .timeout = settings_.download_timeout,
                                      .first_byte = first,
                                      .on_body = on_body,
                                      .end_byte = first + count})
                                    .status();
    if (std::ssize(range) >= count) return absl::OkStatus();
    return status.ok() ? absl::UnavailableError("the download ended early") : status;
  }));
  range.resize(count);
  return range;
}

absl::Status HubClient::Download(const std::string& commit, PartialBlob& blob) {
  const RemoteFile& file = blob.expected();
  spdlog::info("Downloading {} of {} ({}){}", file.name, id_.repository, FormatBytes(file.bytes),
               blob.bytes() > 0 ? ", resuming at " + FormatBytes(blob.bytes()) : "");
  // Every attempt starts at the Hub, because the address that it redirects to expires.
  const std::string url = FileUrl(commit, file.name);
  return Retry([&] { return DownloadOnce(url, blob); }, [&] { return blob.bytes(); });
}

absl::Status HubClient::DownloadOnce(const std::string& url, PartialBlob& blob) {
  const RemoteFile& file = blob.expected();
  if (blob.bytes() == file.bytes) return absl::OkStatus();
  Progress progress(file.name, blob.bytes(), file.bytes);
  bool aligned = false;
  const auto on_body = [&](const HttpReply& reply, std::string_view bytes) -> absl::Status {
    if (!std::exchange(aligned, true)) RETURN_IF_ERROR(AlignWithReply(reply, blob));
    RETURN_IF_ERROR(blob.Append(bytes));
    progress.Update(blob.bytes());
    return absl::OkStatus();
  };
  const absl::Status status =
      Send({url, settings_.download_timeout, blob.bytes(), on_body}).status();

  if (absl::IsOutOfRange(status)) {  // The next attempt asks for the whole file.
    RETURN_IF_ERROR(blob.Clear());
    return absl::UnavailableError(status.message());
  }
  if (!status.ok() || blob.bytes() == file.bytes) return status;
  return absl::UnavailableError(
      absl::StrCat("the download ended after ", blob.bytes(), " of ", file.bytes, " bytes"));
}

std::string HubClient::FileUrl(const std::string& commit, const std::string& name) const {
  return absl::StrCat(settings_.endpoint, "/", id_.repository, "/resolve/", commit, "/",
                      absl::StrReplaceAll(EscapeForUrl(name), {{"%2F", "/"}}));
}

absl::StatusOr<HttpReply> HubClient::Send(const HttpRequest& request) {
  retry_after_ = {};
  absl::StatusOr<HttpReply> reply = http_.Send(request);
  // The Hub refuses an expired token even for a public model, which needs none.
  if (reply.ok() && reply->code == 401 && reply->token_was_sent) {
    spdlog::warn("{} refused the token from {}; trying without it", settings_.endpoint,
                 settings_.token_source);
    token_refused_ = true;
    http_.ForgetToken();
    reply = http_.Send(request);
  }
  if (!reply.ok() || reply->successful() || (request.is_answer && request.is_answer(*reply))) {
    return reply;
  }
  retry_after_ = RequestedWait(*reply);
  return Refusal(*reply);
}

std::string HubClient::TokenAdvice() const {
  if (settings_.token.empty()) return "set HF_TOKEN to a token that may read it";
  if (token_refused_) {
    return absl::StrCat("replace the token from ", settings_.token_source,
                        ", which was refused and may have expired");
  }
  return absl::StrCat("check that the token from ", settings_.token_source, " may read it");
}

absl::Status HubClient::Refusal(const HttpReply& reply) const {
  const std::string kind = reply.Header("x-error-code");
  const std::string detail = reply.Header("x-error-message");
  const std::string answer =
      absl::StrCat(settings_.endpoint, " answered ", reply.code, detail.empty() ? "" : ": ",
                   absl::Utf8SafeCHexEscape(detail));
  const std::string token_advice = TokenAdvice();
  if (kind == "GatedRepo") {
    return absl::PermissionDeniedError(absl::StrCat("the model is gated. Ask for access at ",
                                                    settings_.endpoint, "/", id_.repository,
                                                    ", and ", token_advice, " (", answer, ")"));
  }
  if (kind == "RevisionNotFound") {
    return absl::NotFoundError(absl::StrCat("the model has no branch, tag or commit '",
                                            id_.revision, "'. Check what follows the @"));
  }
  if (reply.code == 401 || reply.code == 403 || reply.code == 404) {
    const std::string advice = absl::StrCat(token_advice, " (", answer, ")");
    if (listed_) {
      return absl::PermissionDeniedError(
          "the Hub lists this file but does not send it. If the model is restricted, " + advice);
    }
    if (reply.code == 403) {
      return absl::PermissionDeniedError(
          "access is refused, by the Hub or a proxy on the way. If the model is restricted, " +
          advice);
    }
    // The Hub answers alike for what is private and what does not exist.
    return absl::NotFoundError(
        "not found, as a folder here or on the Hub. Check the spelling; if the model is private, " +
        advice);
  }
  if (reply.code == 416) return absl::OutOfRangeError(answer);
  const bool may_pass = reply.code == 408 || reply.code == 429 || reply.code >= 500;
  return may_pass ? absl::UnavailableError(answer) : absl::UnknownError(answer);
}

absl::Status HubClient::Retry(absl::FunctionRef<absl::Status()> attempt,
                              absl::FunctionRef<int64_t()> progress) {
  int64_t furthest = progress();
  for (int failures = 1;; ++failures) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status)) return status;
    if (progress() > furthest) {
      furthest = progress();
      failures = 1;
    }
    if (failures >= settings_.attempts) {
      return absl::UnavailableError(absl::StrCat(status.message(), ". Check the connection to ",
                                                 settings_.endpoint,
                                                 " and start again; downloads resume"));
    }
    const auto wait = std::max<std::chrono::milliseconds>(
        settings_.first_retry_wait * (1 << (failures - 1)), retry_after_);
    spdlog::warn("{}; trying again in {:.0f} s", std::string(status.message()), wait.count() / 1e3);
    settings_.sleep(wait);
  }
}

}  // namespace nibble
