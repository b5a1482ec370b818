#include "model/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/json_node.h"
#include "base/status.h"

namespace caravan {
namespace {

static_assert(std::endian::native == std::endian::little,
              "safetensors data is little-endian, and is read without byte swapping");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // From the safetensors specification.

absl::StatusOr<std::vector<uint64_t>> ReadUint64Array(const JsonNode& node) {
  const Json& array = node.json();
  const auto make_error = [&](const Json& invalid_value) {
    return node.MakeError("expected an array of non-negative integers, found %s",
                          JsonNode(invalid_value).FormatValue());
  };
  if (!array.is_array()) return make_error(array);
  for (const Json& element : array) {
    if (!element.is_number_unsigned()) return make_error(element);
  }
  return array.get<std::vector<uint64_t>>();
}

// Returns 0 for a dtype that is never read.
int GetStoredElementSize(const StoredTensor& tensor) {
  if (tensor.dtype) return GetDTypeSize(*tensor.dtype);
  if (tensor.is_fp64() || tensor.dtype_name == "I64") return 8;
  if (tensor.dtype_name == "I32") return 4;
  return tensor.dtype_name == "I8" || tensor.dtype_name == "F8_E4M3" ? 1 : 0;
}

bool HasExpectedByteSize(const StoredTensor& tensor) {
  uint64_t expected_bytes = GetStoredElementSize(tensor);
  for (const uint64_t dimension : tensor.shape) {
    if (__builtin_mul_overflow(expected_bytes, dimension, &expected_bytes)) return false;
  }
  return expected_bytes == tensor.bytes.size();
}

absl::StatusOr<StoredTensor> ParseTensor(const JsonNode& entry, absl::string_view data) {
  ASSIGN_OR_RETURN(const absl::string_view dtype_name, entry["dtype"].GetString());
  StoredTensor tensor = {.dtype_name = std::string(dtype_name)};
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    if (dtype_name == GetSafetensorsDTypeName(dtype)) tensor.dtype = dtype;
  }
  ASSIGN_OR_RETURN(tensor.shape, ReadUint64Array(entry["shape"]));

  ASSIGN_OR_RETURN(const std::vector<uint64_t> offsets, ReadUint64Array(entry["data_offsets"]));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return InvalidArgument("data_offsets must be [begin, end] with begin <= end, not [%s]",
                           absl::StrJoin(offsets, ", "));
  }
  if (offsets[1] > data.size()) {
    return InvalidArgument(
        "the file is truncated: data_offsets end at %d, but it has %d data bytes", offsets[1],
        data.size());
  }
  tensor.bytes = data.substr(offsets[0], offsets[1] - offsets[0]);
  if (GetStoredElementSize(tensor) != 0 && !HasExpectedByteSize(tensor)) {
    return InvalidArgument("data_offsets span %d bytes, which does not match %s [%s]",
                           tensor.bytes.size(), dtype_name, absl::StrJoin(tensor.shape, ", "));
  }
  return tensor;
}

// Checks that `tensors` cover all of `data` with no gaps or overlaps.
absl::Status CheckContiguousLayout(absl::string_view data,
                                   const SafetensorsFile::TensorMap& tensors) {
  std::vector<std::tuple<size_t, size_t, absl::string_view>> extents;
  for (const auto& [name, tensor] : tensors) {
    extents.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), name);
  }
  std::sort(extents.begin(), extents.end());
  size_t expected_offset = 0;
  for (const auto& [offset, size_bytes, name] : extents) {
    if (offset != expected_offset) {
      return InvalidArgument("tensor %s: data_offsets %s: they begin at %d, expected %d", name,
                             offset < expected_offset ? "overlap another tensor" : "leave a gap",
                             offset, expected_offset);
    }
    expected_offset += size_bytes;
  }
  if (expected_offset != data.size()) {
    return InvalidArgument("%d bytes follow the last tensor", data.size() - expected_offset);
  }
  return absl::OkStatus();
}

}  // namespace

absl::string_view GetSafetensorsDTypeName(DType dtype) {
  if (dtype == DType::kFp32) return "F32";
  return dtype == DType::kBf16 ? "BF16" : "F16";
}

absl::StatusOr<SafetensorsFile::TensorMap> SafetensorsFile::ParseContents(
    absl::string_view contents) {
  uint64_t header_bytes = 0;
  if (contents.size() < sizeof(header_bytes)) {
    return InvalidArgument("the file is truncated: it has only %d bytes", contents.size());
  }
  std::memcpy(&header_bytes, contents.data(), sizeof(header_bytes));
  contents.remove_prefix(sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes) {
    return InvalidArgument("not a safetensors file: the header size %d exceeds %d bytes",
                           header_bytes, kMaxHeaderBytes);
  }
  if (header_bytes > contents.size()) {
    return InvalidArgument("the file is truncated: it has %d of the header's %d bytes",
                           contents.size(), header_bytes);
  }

  const absl::StatusOr<Json> header = ParseJson(contents.substr(0, header_bytes));
  RETURN_IF_ERROR(WithContext("invalid header", header.status()));
  RETURN_IF_ERROR(WithContext("invalid header", JsonNode(*header).CheckIsObject()));

  const absl::string_view data = contents.substr(header_bytes);
  TensorMap tensors;
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<StoredTensor> tensor = ParseTensor(JsonNode(entry), data);
    if (!tensor.ok()) return WithContext("tensor " + name, tensor.status());
    tensors.emplace(name, *std::move(tensor));
  }
  RETURN_IF_ERROR(CheckContiguousLayout(data, tensors));
  return tensors;
}

absl::StatusOr<std::unique_ptr<SafetensorsFile>> SafetensorsFile::Open(
    const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(auto file, MappedFile::Open(path));
  RETURN_IF_ERROR(CheckNotLfsPointer(path, file->bytes()));
  absl::StatusOr<TensorMap> tensors = ParseContents(file->bytes());
  if (!tensors.ok()) return WithContext(path.string(), tensors.status());
  return std::unique_ptr<SafetensorsFile>(
      new SafetensorsFile(std::move(file), *std::move(tensors)));
}

SafetensorsFile::SafetensorsFile(std::unique_ptr<MappedFile> file, TensorMap tensors)
    : file_(std::move(file)), tensors_(std::move(tensors)) {}

bool IsContainedPath(absl::string_view path) {
  const std::vector<absl::string_view> components = absl::StrSplit(path, '/');
  return !std::ranges::contains(components, "") && !std::ranges::contains(components, "..") &&
         components.back() != "." && std::ranges::none_of(path, absl::ascii_iscntrl);
}

absl::StatusOr<std::set<std::string>> ReadShardNames(const std::filesystem::path& index_path) {
  ASSIGN_OR_RETURN(const Json index, ReadJsonFile(index_path));
  const Json& weight_map = GetMemberOrNull(index, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) {
    return InvalidArgument("%s: weight_map must map tensor names to file names",
                           index_path.string());
  }
  std::set<std::string> shard_names;
  for (const Json& shard_name : weight_map) {
    if (!shard_name.is_string() || !IsContainedPath(shard_name.get<std::string>())) {
      return InvalidArgument("%s: a shard must be a file inside the model directory, not %s",
                             index_path.string(), JsonNode(shard_name).FormatValue());
    }
    shard_names.insert(shard_name.get<std::string>());
  }
  return shard_names;
}

}  // namespace caravan
