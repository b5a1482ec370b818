#include "server/api/wire_format.h"

#include <algorithm>

#include "base/status.h"
#include "base/utf8.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace caravan {
namespace {

using google::protobuf::internal::WireFormatLite;

// Covers the largest nested message or string object, with its malloc header and its entry in a
// growing array.
constexpr int64_t kBytesPerObject = 160;
// A scalar in a growing array, or an unknown scalar field.
constexpr int64_t kBytesPerScalar = 48;
// An element of a packed field takes 4 bytes, and a growing array has up to 3 slots for it.
constexpr int64_t kBytesPerPackedElement = 12;

struct WireField {
  int number;
  bool is_length_delimited;
  absl::string_view payload;  // Empty unless is_length_delimited.
};

// Calls `visit` for each top-level field, until it fails. Groups, which proto3 lacks, are
// malformed.
template <typename Visitor>
absl::Status VisitWireFields(absl::string_view serialized, Visitor visit) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(serialized.data()),
                                               serialized.size());
  while (input.CurrentPosition() < serialized.size()) {
    const int field_offset = input.CurrentPosition();
    const uint32_t tag = input.ReadTag();
    const WireFormatLite::WireType type = WireFormatLite::GetTagWireType(tag);
    const bool is_length_delimited = type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
    int length = 0;
    const bool is_valid = is_length_delimited
                              ? input.ReadVarintSizeAsInt(&length) && input.Skip(length)
                              : type != WireFormatLite::WIRETYPE_START_GROUP &&
                                    WireFormatLite::SkipField(&input, tag);
    if (!is_valid) {
      return InvalidArgument("the request has a malformed Protobuf field at offset %d of a message",
                             field_offset);
    }
    RETURN_IF_ERROR(visit(WireField{WireFormatLite::GetTagFieldNumber(tag), is_length_delimited,
                                    serialized.substr(input.CurrentPosition() - length, length)}));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> EstimateMessageBytes(const google::protobuf::Descriptor& descriptor,
                                             absl::string_view serialized, int depth);

absl::StatusOr<int64_t> EstimatePayloadBytes(const google::protobuf::FieldDescriptor* field,
                                             absl::string_view payload, int depth) {
  if (field == nullptr) return 2 * std::ssize(payload);
  if (field->message_type() != nullptr) {
    return EstimateMessageBytes(*field->message_type(), payload, depth + 1);
  }
  if (field->type() == google::protobuf::FieldDescriptor::TYPE_STRING) {
    RETURN_IF_ERROR(CheckUtf8(field->name(), payload));
    if (field->file()->package() != "google.protobuf") return payload.size();
    // The strings of a Value are copied to JSON text, in which a byte can become a 6-byte escape.
    return 8 * std::ssize(payload);
  }
  // Each varint ends with a byte below 0x80. The second term covers fixed-width elements.
  const int64_t num_varints =
      std::ranges::count_if(payload, [](uint8_t byte) { return byte < 0x80; });
  return kBytesPerPackedElement * std::max(num_varints, std::ssize(payload) / 4);
}

absl::StatusOr<int64_t> EstimateMessageBytes(const google::protobuf::Descriptor& descriptor,
                                             absl::string_view serialized, int depth) {
  // google.protobuf.Value is recursive.
  const int max_depth = google::protobuf::io::CodedInputStream::GetDefaultRecursionLimit();
  if (depth > max_depth) {
    return InvalidArgument("the request's messages are nested more than %d levels deep", max_depth);
  }
  int64_t num_bytes = kBytesPerObject;
  RETURN_IF_ERROR(VisitWireFields(serialized, [&](const WireField& field) -> absl::Status {
    num_bytes += field.is_length_delimited ? kBytesPerObject : kBytesPerScalar;
    if (!field.is_length_delimited) return absl::OkStatus();
    ASSIGN_OR_RETURN(
        const int64_t payload_bytes,
        EstimatePayloadBytes(descriptor.FindFieldByNumber(field.number), field.payload, depth));
    num_bytes += payload_bytes;
    return absl::OkStatus();
  }));
  return num_bytes;
}

}  // namespace

absl::StatusOr<int64_t> EstimateParsedBytes(const google::protobuf::Descriptor& descriptor,
                                            absl::string_view serialized) {
  return EstimateMessageBytes(descriptor, serialized, /*depth=*/0);
}

absl::string_view FindStringField(int field_number, absl::string_view serialized) {
  absl::string_view value;
  VisitWireFields(serialized, [&](const WireField& field) {
    if (field.number == field_number && field.is_length_delimited) value = field.payload;
    return absl::OkStatus();
  }).IgnoreError();  // EstimateParsedBytes reports malformed input.
  return value;
}

}  // namespace caravan
