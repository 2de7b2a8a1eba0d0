#include "server/api/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "server/generation/refusal.h"
#include "server/parse/json_text.h"

namespace nibble {
namespace {

using nlohmann::json;

// Builds a document as ParseBody says, and stops as soon as it is past a limit. ordered_json would
// keep the order of keys by itself, but takes quadratic time over a large object.
class BodyReader final : public json::json_sax_t {
 public:
  explicit BodyReader(OrderedKeys ordered_keys) : ordered_keys_(ordered_keys) {}

  absl::StatusOr<JsonNode> Run(std::string_view body) && {
    if (!json::sax_parse(body, this)) return error_;
    RETURN_IF_ERROR(CheckBytesBesideImages(std::ssize(body) - image_bytes_));
    return JsonNode::Of(std::move(root_), "request");
  }

  bool null() override { return Value(nullptr); }
  bool boolean(bool value) override { return Value(value); }
  bool number_integer(int64_t value) override { return Value(value); }
  bool number_unsigned(uint64_t value) override { return Value(value); }
  bool number_float(double value, const std::string& spelling) override {
    return ordered_depth_ > 0 ? Spell(spelling) : Value(value);
  }
  bool string(std::string& value) override {
    if (after_image_key_) image_bytes_ += std::ssize(value);
    return (after_image_key_ || CountText(value)) && Value(std::move(value));
  }
  bool binary(json::binary_t&) override { return false; }  // Text has none.
  bool start_object(size_t) override { return Open(json::object(), "{"); }
  bool start_array(size_t) override { return Open(json::array(), "["); }
  bool end_object() override { return Close('}'); }
  bool end_array() override { return Close(']'); }

  bool key(std::string& name) override {
    if (!CountText(name)) return false;
    if (ordered_depth_ > 0) {
      Separate();
      absl::StrAppend(&text_, AsJsonString(name), ":");
      return true;
    }
    member_ = &(*open_.back())[name];
    after_ordered_key_ = std::ranges::count(ordered_keys_, name) > 0;
    after_image_key_ = name == "url" || name == "image_url" || name == "data";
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
  // Returns where the next value of the document goes.
  json& Place() {
    if (open_.empty()) return root_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : *member_;
  }

  void Separate() {
    if (!text_.empty() && std::string_view("{[:").find(text_.back()) == text_.npos) text_ += ',';
  }

  bool Count() {
    after_ordered_key_ = after_image_key_ = false;
    return ++values_ <= kMaxJsonValues ||
           Fail(Invalid("the body may have at most ", kMaxJsonValues, " JSON values"));
  }

  // Text alone can show that a body is too long before all of it is built.
  bool CountText(std::string_view text) {
    absl::Status status = CheckBytesBesideImages(text_bytes_ += std::ssize(text));
    return status.ok() || Fail(std::move(status));
  }

  bool Spell(std::string_view spelling) {
    Separate();
    text_ += spelling;
    return Count();
  }

  bool Value(json value) {
    if (ordered_depth_ > 0) return Spell(value.dump());
    Place() = std::move(value);
    return Count();
  }

  bool Open(json empty, std::string_view bracket) {
    if (std::ssize(open_) + ordered_depth_ >= kMaxJsonDepth) {
      return Fail(Invalid("the body may nest at most ", kMaxJsonDepth, " levels deep"));
    }
    if (after_ordered_key_ || ordered_depth_ > 0) {
      ++ordered_depth_;
      return Spell(bracket);
    }
    open_.push_back(&(Place() = std::move(empty)));
    return Count();
  }

  bool Close(char bracket) {
    if (ordered_depth_ == 0) {
      open_.pop_back();
      return true;
    }
    text_ += bracket;
    if (--ordered_depth_ == 0) Place() = std::exchange(text_, {});
    return true;
  }

  bool Fail(absl::Status error) {
    error_ = std::move(error);
    return false;
  }

  const OrderedKeys ordered_keys_;
  json root_;
  std::vector<json*> open_;  // The containers that have begun and not ended.
  json* member_ = nullptr;   // The value of the last key.
  std::string text_;         // The value of an ordered key, so far.
  absl::Status error_;
  int values_ = 0;
  bool after_ordered_key_ = false;
  bool after_image_key_ = false;
  int64_t image_bytes_ = 0, text_bytes_ = 0;
  int ordered_depth_ = 0;  // The open containers in text_.
};

}  // namespace

absl::StatusOr<JsonNode> ParseBody(std::string_view body, OrderedKeys ordered_keys) {
  return BodyReader(ordered_keys).Run(WithoutLoneSurrogates(body));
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
