#include "client/command/batch_files.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "client/command/user_text.h"

namespace nibble {
namespace {

// The order of a schema's or a tool's keys reaches the prompt, so it must be kept.
using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 256;  // Twice the server's limit. Copying and printing a value recurse.
constexpr std::string_view kResultStart = R"({"id":"batch_req_)";

absl::StatusOr<Json> ParseObject(std::string_view text) {
  bool too_deep = false;
  const auto check_depth = [&too_deep](int depth, Json::parse_event_t, Json&) {
    too_deep |= depth > kMaxDepth;
    return !too_deep;
  };
  try {
    Json value = Json::parse(text, check_depth);
    if (too_deep) return Invalid("it is nested more than ", kMaxDepth, " levels deep");
    if (value.is_object()) return value;
    return Invalid("it is not a JSON object");
  } catch (const Json::parse_error& error) {
    return Invalid("it is not JSON in UTF-8, at byte ", error.byte);
  } catch (const Json::out_of_range&) {
    return Invalid("it has a number that is too large");
  }
}

// A text in quotes, with its control characters escaped.
std::string Shown(const std::string& text) { return Json(text).dump(); }

std::string ResultId(const BatchRequest& request) {
  const std::string text = absl::StrCat(Shown(request.custom_id), request.path, " ", request.body);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return "batch_req_" + absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), 16});
}

bool IsBlank(const std::string& line) {
  return absl::StripAsciiWhitespace(absl::StripPrefix(line, kByteOrderMark)).empty();
}

bool IsRoute(const std::string& path) {
  return path.starts_with('/') && std::ranges::all_of(path, [](unsigned char c) {
           return absl::ascii_isalnum(c) || c == '/' || c == '_' || c == '-';
         });
}

absl::StatusOr<BatchRequest> ParseRequest(std::string_view line) {
  ASSIGN_OR_RETURN(Json fields, ParseObject(line));
  if (!fields["custom_id"].is_string()) return Invalid("custom_id must be a string");
  if (fields["method"] != "POST") return Invalid("method must be \"POST\"");
  if (!fields["url"].is_string() || !IsRoute(fields["url"])) {
    return Invalid("url must be a path, such as \"/v1/chat/completions\"");
  }
  const Json& body = fields["body"];
  if (!body.is_object()) return Invalid("body must be an object");
  if (body.value("stream", Json()) == true) return Invalid("body.stream must not be true");
  BatchRequest request{
      .custom_id = fields["custom_id"], .path = fields["url"], .body = body.dump()};
  request.id = ResultId(request);
  return request;
}

Json Result(const BatchRequest& request, Json response, Json error) {
  return {{"id", request.id},
          {"custom_id", request.custom_id},
          {"response", std::move(response)},
          {"error", std::move(error)}};
}

// A header or libcurl's message need not be UTF-8.
std::string AsLine(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

absl::Status FileError(const char* action, const std::string& path) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot ", action, " ", path, ": ", std::strerror(errno)));
}

}  // namespace

absl::StatusOr<std::vector<BatchRequest>> ReadBatchInput(const std::string& path) {
  std::ifstream file(path);
  if (!file) return FileError("read", path);
  std::vector<BatchRequest> requests;
  std::map<std::string, size_t> line_of;
  size_t number = 0;
  for (std::string line; std::getline(file, line);) {
    const std::string place = absl::StrCat(path, ", line ", ++number);
    if (IsBlank(line)) continue;
    absl::StatusOr<BatchRequest> request = ParseRequest(line);
    RETURN_IF_ERROR(InContext(place, request.status()));
    if (const auto [first, is_new] = line_of.emplace(request->custom_id, number); !is_new) {
      return Invalid(place, ": custom_id ", Shown(first->first), " is that of line ",
                     first->second);
    }
    requests.push_back(*std::move(request));
  }
  if (file.bad()) return FileError("read", path);
  if (requests.empty()) return Invalid(path, " holds no request");
  return requests;
}

absl::StatusOr<std::unique_ptr<BatchOutput>> BatchOutput::Open(
    const std::string& path, std::vector<BatchRequest>& requests) {
  std::error_code ignored;
  if (std::filesystem::is_other(path, ignored)) {
    return Invalid("--output must be a regular file, which a later run can read, but is ", path);
  }
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) return FileError("write", path);
  std::unique_ptr<BatchOutput> output(new BatchOutput(path, descriptor));
  // Some network file systems have no locks, and fail in another way.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return Invalid("another nibble batch is writing ", path);
  }
  RETURN_IF_ERROR(output->Resume(requests));
  return output;
}

BatchOutput::~BatchOutput() { close(descriptor_); }

absl::Status BatchOutput::Resume(std::vector<BatchRequest>& requests) {
  std::set<std::string> unanswered;
  for (const BatchRequest& request : requests) unanswered.insert(request.id);
  std::ifstream file(path_);
  if (!file) return FileError("read", path_);
  off_t whole_bytes = 0;
  size_t number = 0;
  bool lacks_line_end = false;  // As when an editor has saved the file.
  for (std::string line; std::getline(file, line); whole_bytes += std::ssize(line) + 1) {
    const std::string place = absl::StrCat(path_, ", line ", ++number);
    absl::StatusOr<Json> result = ParseObject(line);
    if (file.eof() && !result.ok() &&
        (line.starts_with(kResultStart) || kResultStart.starts_with(line))) {
      if (ftruncate(descriptor_, whole_bytes) != 0) return FileError("write", path_);
      break;
    }
    lacks_line_end = file.eof();
    if (IsBlank(line)) continue;
    if (!result.ok() || !(*result)["id"].is_string() || !(*result)["custom_id"].is_string() ||
        !result->contains("response")) {
      return Invalid(place, " is no result of nibble batch; name another --output");
    }
    if (unanswered.erase((*result)["id"].get<std::string>()) == 0) {
      return Invalid(place, " answers custom_id ", Shown((*result)["custom_id"]),
                     " again, or for a request that the input does not have as it was; delete "
                     "that line, or name another --output");
    }
    const Json& response = (*result)["response"];
    ++results_;
    failures_ += !response.is_object() || response.value("status_code", Json()) != 200;
  }
  if (file.bad()) return FileError("read", path_);
  if (lacks_line_end && write(descriptor_, "\n", 1) != 1) return FileError("write", path_);
  std::erase_if(requests, [&](const BatchRequest& one) { return !unanswered.contains(one.id); });
  return absl::OkStatus();
}

absl::Status BatchOutput::AddResponse(const BatchRequest& request, int status,
                                      std::string_view request_id, std::string_view body) {
  absl::StatusOr<Json> parsed = ParseObject(body);
  if (!parsed.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the reply to custom_id ", Shown(request.custom_id), " has status ", status,
                     " and is not a JSON object; check that --url is nibble-server's HTTP port"));
  }
  Json response = {
      {"status_code", status}, {"request_id", request_id}, {"body", *std::move(parsed)}};
  return Append(AsLine(Result(request, std::move(response), nullptr)), status != 200);
}

absl::Status BatchOutput::AddError(const BatchRequest& request, std::string_view code,
                                   std::string_view message) {
  return Append(AsLine(Result(request, nullptr, {{"code", code}, {"message", message}})), true);
}

absl::Status BatchOutput::Append(const std::string& line, bool failed) {
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = write(descriptor_, rest.data(), rest.size());
    if (written < 0) return FileError("write", path_);
    rest.remove_prefix(written);
  }
  ++results_;
  failures_ += failed;
  return absl::OkStatus();
}

}  // namespace nibble
