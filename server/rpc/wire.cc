#include "server/rpc/wire.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/slice.h>

#include <map>
#include <string>
#include <string_view>

#include "server/generation/limits.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

// Clients take 8 KiB of headers, and escaping can make three bytes of one.
constexpr size_t kMaxStatusBytes = 2048;

constexpr int kMaxListItems = 1 << 16;
constexpr int kMaxMapEntries = 1 << 19;  // Above the size of any vocabulary.

// The memory of an item while it is parsed, as a message and as the request's copy together.
constexpr int64_t kListItemBytes = 400;
constexpr int64_t kMapEntryBytes = 100;
constexpr int64_t kUnreservedBytes = 1 << 20;

std::string NameOf(const Descriptor& type) { return std::string(type.full_name()); }

bool HasWireType(const FieldDescriptor& field, Wire::WireType type) {
  return type == Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field.type())) ||
         (field.is_packable() && type == Wire::WIRETYPE_LENGTH_DELIMITED);
}

// Looks through a message before it is parsed. Two bytes on the wire, such as an empty string in a
// list, can take a hundred in memory.
class Survey {
 public:
  explicit Survey(const grpc::Slice& bytes)
      : input_(bytes.begin(), static_cast<int>(bytes.size())) {}

  // False if the bytes are no message. No request type contains itself, which bounds the depth.
  bool Walk(const Descriptor& type) {
    while (const uint32_t tag = input_.ReadTag()) {
      const int number = Wire::GetTagFieldNumber(tag);
      const FieldDescriptor* field = type.FindFieldByNumber(number);
      if (field && !HasWireType(*field, Wire::GetTagWireType(tag))) field = nullptr;
      if (!field && unknown_.ok()) {
        unknown_ = absl::UnimplementedError(
            absl::StrCat("field number ", number, " of ", NameOf(type),
                         " is unknown to this release; leave it unset, or upgrade the server"));
      }
      if (field && field->is_repeated() && !field->is_packable()) ++items_[field];
      const Descriptor* inner = field ? field->message_type() : nullptr;
      if (!(inner ? WalkInto(*inner) : Wire::SkipField(&input_, tag))) return false;
    }
    return input_.ConsumedEntireMessage();
  }

  absl::Status Verdict() const {
    RETURN_IF_ERROR(unknown_);
    for (const auto& [field, count] : items_) {
      const std::string name(field->name());
      int limit = field->is_map() ? kMaxMapEntries : kMaxListItems;
      if (name == "stop") limit = kMaxStopStrings;
      if (count <= limit) continue;
      return Invalid(name, " may have at most ", limit,
                     field->message_type() ? " items" : " strings", ", but has ", count);
    }
    return absl::OkStatus();
  }

  int64_t ItemBytes() const {
    int64_t bytes = 0;
    for (const auto& [field, count] : items_) {
      bytes += count * (field->is_map() ? kMapEntryBytes : kListItemBytes);
    }
    return bytes;
  }

 private:
  bool WalkInto(const Descriptor& type) {
    int size = 0;
    if (!input_.ReadVarintSizeAsInt(&size)) return false;
    const CodedInputStream::Limit outer = input_.PushLimit(size);
    return Walk(type) && input_.CheckEntireMessageConsumedAndPopLimit(outer);
  }

  CodedInputStream input_;
  absl::Status unknown_;
  std::map<const FieldDescriptor*, int> items_;  // Over the whole request.
};

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  std::string message(status.message());
  if (message.size() > kMaxStatusBytes) {
    message.resize(ValidUtf8Bytes(std::string_view(message).substr(0, kMaxStatusBytes)));
    message += "...";
  }
  return {static_cast<grpc::StatusCode>(status.code()), message};
}

absl::Status Parse(const grpc::ByteBuffer& bytes, Message& message, const ReserveMemory& reserve) {
  const Descriptor& type = *message.GetDescriptor();
  grpc::Slice whole;
  if (!bytes.DumpToSingleSlice(&whole).ok()) return Invalid("the call has no ", NameOf(type));
  if (Survey survey(whole); survey.Walk(type)) {
    RETURN_IF_ERROR(survey.Verdict());
    if (reserve && survey.ItemBytes() > kUnreservedBytes) {
      RETURN_IF_ERROR(reserve(survey.ItemBytes()));
    }
    if (message.ParseFromArray(whole.begin(), static_cast<int>(whole.size()))) {
      return absl::OkStatus();
    }
  }
  return Invalid("the request is not a ", NameOf(type), ", or one of its strings is not UTF-8");
}

grpc::ByteBuffer Serialize(const Message& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

absl::Status CheckAnswerSize(size_t bytes, const char* advice) {
  if (bytes <= kMaxAnswerBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("an answer may have at most ", kMaxAnswerBytes,
                                                   " bytes, but this one reached ", bytes, "; ",
                                                   advice));
}

}  // namespace nibble
