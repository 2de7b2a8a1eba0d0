#include "server/jinja/from_json.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "server/jinja/limits.h"

namespace nibble::jinja {
namespace {

// Takes the parser's events, since a document would lose the digits of long integers, and either
// the order of keys or linear time.
class Builder {
 public:
  bool null() { return Add(Value::None()); }
  bool boolean(bool truth) { return Add(Value::Bool(truth)); }
  bool number_integer(int64_t number) { return Add(Value::Int(number)); }
  bool number_unsigned(uint64_t number) {
    return Add(number <= INT64_MAX ? Value::Int(number) : Value::LongInt(std::to_string(number)));
  }
  bool number_float(double number, const std::string& text) {
    return Add(text.find_first_of(".eE") == kNowhere ? Value::LongInt(text) : Value::Float(number));
  }
  bool string(const std::string& text) { return Add(Value(String(text, /*from_caller=*/true))); }
  bool key(const std::string& text) { return string(text); }
  bool binary(const nlohmann::json::binary_t&) { return false; }

  bool start_array(size_t) {
    open_.emplace_back();
    if (open_.size() <= kMaxJsonDepth + 1) return true;
    fault_ = Invalid("is nested more than ", kMaxJsonDepth, " deep");
    return false;
  }
  bool start_object(size_t size) { return start_array(size); }
  bool end_array() { return Add(Value(Close())); }
  bool end_object() {
    std::vector<Value> parts = Close();
    Dict dict;
    for (size_t index = 0; index < parts.size(); index += 2) {
      dict.Set(std::move(parts[index]), std::move(parts[index + 1]));
    }
    return Add(Value(std::move(dict)));
  }

  bool parse_error(size_t bytes_read, const std::string&, const nlohmann::json::exception&) {
    fault_ = Invalid("is not valid JSON, at byte ", bytes_read - 1);
    return false;
  }

  absl::StatusOr<Value> Result() const {
    RETURN_IF_ERROR(fault_);
    return open_[0][0];
  }

 private:
  bool Add(Value value) {
    Budget::Charge(1);
    open_.back().push_back(std::move(value));
    return true;
  }

  std::vector<Value> Close() {
    std::vector<Value> parts = std::move(open_.back());
    open_.pop_back();
    return parts;
  }

  // The document, and then each open array's items or object's keys and values.
  std::vector<std::vector<Value>> open_{1};
  absl::Status fault_;
};

}  // namespace

absl::StatusOr<Value> FromCallersJson(std::string_view json) {
  // The parser would take it for the end.
  if (const size_t zero = json.find('\0'); zero != kNowhere) {
    return Invalid("is not valid JSON, at byte ", zero);
  }
  Builder builder;
  nlohmann::json::sax_parse(json, &builder);
  return builder.Result();
}

}  // namespace nibble::jinja
