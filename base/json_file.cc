#include "base/json_file.h"

#include <cerrno>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

namespace nibble {
namespace {

using nlohmann::json;

// Python writes Infinity and NaN as bare words, which JSON lacks. This respells them as
// transformers 5 does: {"__float__": "NaN"}.
std::string WrapNonFinite(std::string_view text) {
  std::string wrapped;
  size_t copied = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') quoted = !quoted;
    if (quoted) {
      if (text[at] == '\\') ++at;
      continue;
    }
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (text[at] != word[0] || !text.substr(at).starts_with(word)) continue;
      absl::StrAppend(&wrapped, Text(text.substr(copied, at - copied)), R"({"__float__":")",
                      Text(word), R"("})");
      copied = at + word.size();
      at = copied - 1;
      break;
    }
  }
  return wrapped.append(text.substr(copied));
}

std::optional<double> AsNumber(const json& value) {
  if (value.is_number()) return value.get<double>();
  const auto word = value.find("__float__");
  if (word == value.end()) return std::nullopt;
  if (*word == "Infinity") return HUGE_VAL;
  if (*word == "-Infinity") return -HUGE_VAL;
  if (*word == "NaN") return std::nan("");
  return std::nullopt;
}

std::optional<int64_t> AsInteger(const json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::fabs(number) >= 0x1p63) return std::nullopt;
  return static_cast<int64_t>(number);
}

// Short, and never the content of a container, which may be nested too deeply to print.
std::string Describe(const json& value) {
  if (value.is_object()) return AsNumber(value) ? absl::StrCat(*AsNumber(value)) : "an object";
  if (value.is_array()) return "a list";
  const std::string text = value.dump();
  return text.size() <= 60 ? text : "a long string";
}

}  // namespace

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    return Invalid(path.string(), " is a folder, not a file");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    const int error = errno;
    return absl::Status(
        error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
        absl::StrCat("cannot read ", path.string(), ": ", std::generic_category().message(error)));
  }
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

struct JsonNode::Document {
  std::string source;
  json root;
};

absl::StatusOr<JsonNode> JsonNode::Parse(std::string_view text, std::string source) {
  if (text.starts_with(kGitLfsPointerStart)) return Invalid(source, " ", kGitLfsPointerAdvice);
  json root;
  try {
    root = json::parse(WrapNonFinite(text));
  } catch (const json::exception& error) {
    // Without the library's code before the reason, and the raw bytes after it.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find("] ") + 2);
    reason = reason.substr(0, reason.find("; last read"));
    return Invalid(source, " is not valid JSON (", Text(reason.substr(0, 200)),
                   "); correct it and save it as UTF-8, or download it again");
  }
  return Of(std::move(root), std::move(source));
}

absl::StatusOr<JsonNode> JsonNode::Of(json root, std::string source) {
  if (!root.is_object()) return Invalid(source, " must be a JSON object, but is ", Describe(root));
  JsonNode node;
  node.document_ = std::make_shared<const Document>(Document{std::move(source), std::move(root)});
  node.value_ = &node.document_->root;
  return node;
}

absl::StatusOr<JsonNode> JsonNode::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path));
  return Parse(text, path.string());
}

absl::StatusOr<JsonNode> JsonNode::ReadIfExists(const std::filesystem::path& path) {
  absl::StatusOr<JsonNode> node = Read(path);
  if (!absl::IsNotFound(node.status())) return node;
  JsonNode absent;
  absent.document_ = std::make_shared<const Document>(Document{path.string(), nullptr});
  return absent;
}

bool JsonNode::is_object() const { return raw().is_object(); }
bool JsonNode::is_array() const { return raw().is_array(); }
bool JsonNode::is_string() const { return raw().is_string(); }
size_t JsonNode::size() const { return raw().size(); }

const json& JsonNode::raw() const {
  static const json kNull;
  return present() ? *value_ : kNull;
}

JsonNode JsonNode::Child(const json* value, std::string path) const {
  JsonNode child;
  child.document_ = document_;
  child.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  child.path_ = std::move(path);
  child.fault_ = fault_;
  return child;
}

JsonNode JsonNode::operator[](std::string_view key) const {
  const auto member = raw().find(std::string(key));
  JsonNode child = Child(member == raw().end() ? nullptr : &*member,
                         absl::StrCat(path_, path_.empty() ? "" : ".", Text(key)));
  if (present() && !is_object()) child.fault_ = Mismatch("an object");
  return child;
}

std::string JsonNode::Place() const {
  return absl::StrCat(document_ ? document_->source : "JSON", path_.empty() ? "" : ": ", path_);
}

absl::Status JsonNode::Mismatch(const char* expected) const {
  RETURN_IF_ERROR(fault_);
  if (!present()) return Error("is missing; it must be ", expected);
  return Error("must be ", expected, ", but is ", Describe(*value_));
}

template <class T>
absl::StatusOr<T> JsonNode::Get() const {
  if constexpr (std::is_same_v<T, bool>) {
    if (raw().is_boolean()) return raw().get<bool>();
    return Mismatch("true or false");
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (is_string()) return raw().get<std::string>();
    return Mismatch("a string");
  } else if constexpr (std::is_same_v<T, double>) {
    if (const std::optional<double> number = AsNumber(raw())) return *number;
    return Mismatch("a number");
  } else {
    const std::optional<int64_t> number = AsInteger(raw());
    if (!number) return Mismatch("an integer");
    if (!std::in_range<T>(*number)) return Error("is out of range: ", *number);
    return static_cast<T>(*number);
  }
}

template absl::StatusOr<bool> JsonNode::Get() const;
template absl::StatusOr<int> JsonNode::Get() const;
template absl::StatusOr<int64_t> JsonNode::Get() const;
template absl::StatusOr<double> JsonNode::Get() const;
template absl::StatusOr<std::string> JsonNode::Get() const;

absl::StatusOr<std::vector<JsonNode>> JsonNode::Items() const {
  if (!fault_.ok() || (present() && !is_array())) return Mismatch("a list");
  std::vector<JsonNode> items;
  for (const json& item : raw()) {
    items.push_back(Child(&item, absl::StrCat(path_, "[", items.size(), "]")));
  }
  return items;
}

absl::StatusOr<std::vector<std::pair<std::string, JsonNode>>> JsonNode::Members() const {
  if (!fault_.ok() || (present() && !is_object())) return Mismatch("an object");
  std::vector<std::pair<std::string, JsonNode>> members;
  for (auto member = raw().begin(); member != raw().end(); ++member) {
    members.emplace_back(member.key(), (*this)[member.key()]);
  }
  return members;
}

bool JsonNode::Has(std::string_view key) const { return raw().contains(std::string(key)); }

}  // namespace nibble
