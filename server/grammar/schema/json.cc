#include "server/grammar/schema/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/grammar/limits.h"
#include "server/text/utf8.h"

namespace nibble::grammar {
namespace {

constexpr int kMaxDigits = 400;
constexpr int kStepsPerValue = 30;

// Builds values from nlohmann's SAX events, which alone give a number's own digits.
class Builder {
 public:
  explicit Builder(Budget& budget) : budget_(budget) {}

  absl::StatusOr<JsonPtr> result() const {
    RETURN_IF_ERROR(budget_.status());
    RETURN_IF_ERROR(error_);
    return root_;
  }

  bool null() { return Add({Json::kNull}); }
  bool boolean(bool value) { return Add({value ? Json::kTrue : Json::kFalse}); }
  bool number_integer(int64_t value) { return number_float(0, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return number_float(0, std::to_string(value)); }
  bool number_float(double, const std::string& text) {
    Decimal number = Decimal::Parse(text);
    if (number.digits().size() > kMaxDigits || std::abs(number.order()) > kMaxDigits) {
      return Fail("holds a number with more than ", kMaxDigits, " digits");
    }
    return Add({.kind = Json::kNumber, .number = std::move(number)});
  }
  bool string(std::string& text) { return Add({Json::kString, std::move(text)}); }
  bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_object(size_t) { return Open(Json::kObject); }
  bool start_array(size_t) { return Open(Json::kArray); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }
  bool key(std::string& text) {
    open_.back().second = std::move(text);
    return true;
  }
  bool parse_error(size_t byte, const std::string&, const nlohmann::json::exception& error) {
    constexpr int kNumberOverflow = 406;
    if (error.id == kNumberOverflow) return Fail("holds a number that is too large");
    return Fail("is not valid JSON at byte ", byte);
  }

 private:
  template <class... Pieces>
  bool Fail(const Pieces&... pieces) {
    error_ = Invalid(pieces...);
    return false;
  }

  bool Open(Json::Kind kind) {
    open_.emplace_back(Json{kind}, "");
    return open_.size() <= kMaxNesting || Fail("is nested more than ", kMaxNesting, " deep");
  }

  bool Close() {
    Json value = std::move(open_.back().first);
    open_.pop_back();
    return Add(std::move(value));
  }

  bool Add(Json value) {
    JsonPtr shared = std::make_shared<Json>(std::move(value));
    if (open_.empty()) {
      root_ = std::move(shared);
    } else if (auto& [parent, name] = open_.back(); parent.kind == Json::kArray) {
      parent.items.push_back(std::move(shared));
    } else {
      parent.members[std::move(name)] = std::move(shared);
    }
    return budget_.Spend(kStepsPerValue);
  }

  Budget& budget_;
  std::vector<std::pair<Json, std::string>> open_;  // Each open container has its last key.
  JsonPtr root_;
  absl::Status error_;
};

}  // namespace

std::strong_ordering Json::operator<=>(const Json& other) const {
  if (kind != other.kind) return kind <=> other.kind;
  if (kind == kString) return text <=> other.text;
  if (kind == kArray) {
    return std::lexicographical_compare_three_way(
        items.begin(), items.end(), other.items.begin(), other.items.end(),
        [](const JsonPtr& a, const JsonPtr& b) { return *a <=> *b; });
  }
  if (kind != kObject) return number <=> other.number;
  return std::lexicographical_compare_three_way(
      members.begin(), members.end(), other.members.begin(), other.members.end(),
      [](const auto& a, const auto& b) {
        return a.first != b.first ? a.first <=> b.first : *a.second <=> *b.second;
      });
}

absl::StatusOr<JsonPtr> ParseJson(std::string_view text, Budget& budget) {
  Builder builder(budget);
  if (budget.Spend(text.size() / 2)) nlohmann::json::sax_parse(text, &builder);
  return builder.result();
}

std::string Printable(std::string_view text) {
  constexpr size_t kMostBytes = 64;
  const std::string_view start = text.substr(0, ValidUtf8Bytes(text.substr(0, kMostBytes)));
  const std::string quoted = nlohmann::json(start).dump();
  return absl::StrCat(quoted.substr(1, quoted.size() - 2), start == text ? "" : "...");
}

}  // namespace nibble::grammar
