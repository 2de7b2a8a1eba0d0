#include "server/rpc/wire.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/slice.h>

#include <map>
#include <string>
#include <string_view>

#include "server/generation/limits.h"
#include "server/generation/refusal.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::io::CodedInputStream;

// The low three bits of a field's tag: see https://protobuf.dev/programming-guides/encoding/.
// Types 3 and 4 are proto2's groups, which a proto3 message never has.
enum WireType : uint32_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };
constexpr int kWireTypeBits = 3;

// Clients accept 8 KiB of headers, and percent-encoding can triple a status message's size.
constexpr size_t kMaxStatusBytes = 2048;

constexpr int kMaxListItems = 1 << 16;
constexpr int kMaxMapEntries = 1 << 19;  // Above the size of any vocabulary.

// The memory of an item while it is parsed, as a message and as the request's copy together.
constexpr int64_t kListItemBytes = 400;
constexpr int64_t kMapEntryBytes = 100;
constexpr int64_t kUnreservedBytes = 1 << 20;

std::string NameOf(const Descriptor& type) { return std::string(type.full_name()); }

WireType WireTypeOf(const FieldDescriptor& field) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_STRING:
    case FieldDescriptor::TYPE_BYTES:
    case FieldDescriptor::TYPE_MESSAGE:
      return kLengthDelimited;
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_FIXED32:
    case FieldDescriptor::TYPE_SFIXED32:
      return kFixed32;
    case FieldDescriptor::TYPE_DOUBLE:
    case FieldDescriptor::TYPE_FIXED64:
    case FieldDescriptor::TYPE_SFIXED64:
      return kFixed64;
    default:
      return kVarint;
  }
}

bool HasWireType(const FieldDescriptor& field, WireType type) {
  return type == WireTypeOf(field) || (field.is_packable() && type == kLengthDelimited);
}

// Finds a message's unknown fields and counts the items of its lists, without building it. Parsing
// must wait for that count, because an item of two bytes on the wire can take a hundred in memory.
class WireScanner {
 public:
  explicit WireScanner(const grpc::Slice& bytes)
      : input_(bytes.begin(), static_cast<int>(bytes.size())) {}

  // Returns false if the bytes are not a message. No request type contains itself, which bounds the
  // depth of the recursion.
  bool Scan(const Descriptor& type) {
    while (const uint32_t tag = input_.ReadTag()) {
      const int number = static_cast<int>(tag >> kWireTypeBits);
      if (number == 0) return false;
      const auto wire_type = static_cast<WireType>(tag & ((1 << kWireTypeBits) - 1));
      const FieldDescriptor* field = type.FindFieldByNumber(number);
      if (field && !HasWireType(*field, wire_type)) field = nullptr;
      if (!field && unknown_.ok()) {
        unknown_ = absl::UnimplementedError(
            absl::StrCat("field number ", number, " of ", NameOf(type),
                         " is unknown to this release; leave it unset, or upgrade the server"));
      }
      if (field && field->is_repeated() && !field->is_packable()) ++items_[field];
      const Descriptor* inner = field ? field->message_type() : nullptr;
      const int start = input_.CurrentPosition();
      if (!(inner ? ScanNested(*inner) : SkipValue(wire_type))) return false;
      // In a request only an image has this type.
      if (field && field->type() == FieldDescriptor::TYPE_BYTES)
        image_bytes_ += input_.CurrentPosition() - start;
    }
    return input_.ConsumedEntireMessage();
  }

  absl::Status status() const {
    RETURN_IF_ERROR(CheckBytesBesideImages(input_.CurrentPosition() - image_bytes_));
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
  bool SkipValue(WireType type) {
    uint64_t varint = 0;
    int size = 0;
    switch (type) {
      case kVarint:
        return input_.ReadVarint64(&varint);
      case kFixed64:
        return input_.Skip(8);
      case kLengthDelimited:
        return input_.ReadVarintSizeAsInt(&size) && input_.Skip(size);
      case kFixed32:
        return input_.Skip(4);
    }
    return false;
  }

  bool ScanNested(const Descriptor& type) {
    int size = 0;
    if (!input_.ReadVarintSizeAsInt(&size)) return false;
    const CodedInputStream::Limit outer = input_.PushLimit(size);
    return Scan(type) && input_.CheckEntireMessageConsumedAndPopLimit(outer);
  }

  CodedInputStream input_;
  absl::Status unknown_;
  int image_bytes_ = 0;
  std::map<const FieldDescriptor*, int> items_;  // Summed over the whole request.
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
  if (WireScanner scanner(whole); scanner.Scan(type)) {
    RETURN_IF_ERROR(scanner.status());
    if (reserve && scanner.ItemBytes() > kUnreservedBytes) {
      RETURN_IF_ERROR(reserve(scanner.ItemBytes()));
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
