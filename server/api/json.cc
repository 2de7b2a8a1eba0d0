#include "server/api/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/generation/refusal.h"
#include "server/parse/json_text.h"

namespace nibble {
namespace {

using nlohmann::json;

// Checks a document's syntax and limits before any of it is built, and respells it as ParseBody
// says. ordered_json would do without this pass, but takes quadratic time over a large object.
class Respeller final : public json::json_sax_t {
 public:
  explicit Respeller(OrderedKeys ordered_keys) : ordered_keys_(ordered_keys) {}

  absl::StatusOr<std::string> Run(std::string_view body) && {
    if (!json::sax_parse(body, this)) return error_;
    RETURN_IF_ERROR(CheckBytesBesideImages(std::ssize(body) - image_bytes_));
    return std::move(text_);
  }

  bool null() override { return Value("null"); }
  bool boolean(bool value) override { return Value(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return Value(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) override { return Value(absl::StrCat(value)); }
  bool number_float(double, const std::string& spelling) override { return Value(spelling); }
  bool string(std::string& value) override {
    if (after_image_key_) image_bytes_ += std::ssize(value);
    return Value(AsJsonString(value));
  }
  bool binary(json::binary_t&) override { return false; }  // Text has none.
  bool start_object(size_t) override { return Open("{"); }
  bool start_array(size_t) override { return Open("["); }
  bool end_object() override { return Close('}'); }
  bool end_array() override { return Close(']'); }

  bool key(std::string& name) override {
    Separate();
    absl::StrAppend(&text_, AsJsonString(name), ":");
    after_ordered_key_ = std::ranges::count(ordered_keys_, name) > 0;
    after_image_key_ =
        ordered_depth_ == 0 && (name == "url" || name == "image_url" || name == "data");
    return true;
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    // What follows the reason is the caller's own text, which must stay out of the log.
    const std::string_view reason = error.what();
    const size_t end = std::min(reason.find("; last read"), reason.find(" parsing '"));
    return Fail(Invalid("the body is not valid JSON: ",
                        Text(reason.substr(0, end).substr(reason.find("] ") + 2))));
  }

 private:
  void Separate() {
    if (!text_.empty() && std::string_view("{[:").find(text_.back()) == text_.npos) text_ += ',';
  }

  bool Value(std::string_view spelling) {
    Separate();
    text_ += spelling;
    after_ordered_key_ = after_image_key_ = false;
    return ++values_ <= kMaxJsonValues ||
           Fail(Invalid("the body may have at most ", kMaxJsonValues, " JSON values"));
  }

  bool Open(std::string_view bracket) {
    if (++depth_ > kMaxJsonDepth) {
      return Fail(Invalid("the body may nest at most ", kMaxJsonDepth, " levels deep"));
    }
    if (after_ordered_key_ && ordered_depth_ == 0) {
      ordered_depth_ = depth_;
      ordered_start_ = text_.size();
    }
    return Value(bracket);
  }

  bool Close(char bracket) {
    text_ += bracket;
    if (depth_-- == ordered_depth_) {
      text_.replace(ordered_start_, text_.npos, AsJsonString(text_.substr(ordered_start_)));
      ordered_depth_ = 0;
    }
    return true;
  }

  bool Fail(absl::Status error) {
    error_ = std::move(error);
    return false;
  }

  const OrderedKeys ordered_keys_;
  std::string text_;
  absl::Status error_;
  int values_ = 0;
  int depth_ = 0;
  bool after_ordered_key_ = false;
  bool after_image_key_ = false;
  int64_t image_bytes_ = 0;
  int ordered_depth_ = 0;  // Of the value that will become a string, or 0 outside any.
  size_t ordered_start_ = 0;
};

}  // namespace

absl::StatusOr<JsonNode> ParseBody(std::string_view body, OrderedKeys ordered_keys) {
  ASSIGN_OR_RETURN(const std::string text,
                   Respeller(ordered_keys).Run(WithoutLoneSurrogates(body)));
  return JsonNode::Parse(text, "request");
}

absl::StatusOr<std::vector<JsonNode>> ParseList(const JsonNode& node, std::string_view name,
                                                OrderedKeys ordered_keys) {
  ASSIGN_OR_RETURN(const std::string text, JsonText(node, "a list"));
  if (!node.present()) return std::vector<JsonNode>();
  if (!text.starts_with('[') || !IsJson(text)) return node.Error("must be a list");
  ASSIGN_OR_RETURN(const JsonNode root,
                   ParseBody(absl::StrCat("{", AsJsonString(name), ":", text, "}"), ordered_keys));
  return root[name].Items();
}

absl::StatusOr<std::string> ObjectText(const JsonNode& node) {
  ASSIGN_OR_RETURN(std::string text, JsonText(node, "an object"));
  if (!text.empty() && !IsJsonObject(text)) return node.Error("must be an object");
  return text;
}

absl::StatusOr<std::string> JsonText(const JsonNode& node, const char* expected) {
  if (node.present() && !node.is_string()) return node.Error("must be ", expected);
  return node.GetOr<std::string>("");
}

std::string Dump(const JsonNode& node) { return node.raw().dump(); }

bool Equals(const JsonNode& node, std::string_view text) { return node.raw() == json::parse(text); }

}  // namespace nibble
