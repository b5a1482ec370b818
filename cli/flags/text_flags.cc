#include "cli/flags/text_flags.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/ordered_json.h"
#include "base/utf8.h"
#include "cli/flags/value_flags.h"
#include "google/protobuf/util/json_util.h"

namespace caravan {

std::array<CLI::Option*, 2> AddTextFlags(CLI::App& app, const std::string& flag,
                                         const std::string& help,
                                         const std::function<void(const std::string&)>& on_text) {
  const std::string file_flag = flag + "-file";
  const auto on_argument = [=](const std::string& text) {
    ThrowIfError(flag, CheckUtf8("the value", text));
    on_text(text);
  };
  const auto on_path = [=](const std::string& path) {
    const absl::StatusOr<std::string> contents = ReadFile(path);
    ThrowIfError(file_flag, contents.ok() ? CheckUtf8(path, *contents) : contents.status());
    on_text(
        absl::StrReplaceAll(absl::StripPrefix(*contents, kUtf8ByteOrderMark), {{"\r\n", "\n"}}));
  };
  CLI::Option* const text_option = app.add_option_function<std::string>(flag, on_argument, help);
  return {text_option,
          app.add_option_function<std::string>(file_flag, on_path, "Read " + flag + " from a file")
              ->type_name("FILE")
              ->excludes(text_option)};
}

void ParseJsonFlag(const std::string& flag, const std::string& json,
                   google::protobuf::Message& message) {
  const auto status = google::protobuf::util::JsonStringToMessage(json, &message);
  if (!status.ok()) throw CLI::ValidationError(flag, std::string(status.message()));
}

v1::GenerateRequest ParseRequestArrayFlag(const std::string& field_name, const std::string& json) {
  const std::string flag = "--" + field_name;
  absl::StatusOr<OrderedJson> array = ParseOrderedJson(json);
  ThrowIfError(flag, array.status());
  if (!array->is_array() || array->empty()) {
    throw CLI::ValidationError(flag, "expected a non-empty JSON array");
  }
  // A schema is sent as text, because Protobuf does not preserve the order of its properties.
  const OrderedJson::json_pointer schema_pointer("/function/parameters");
  for (OrderedJson& element : *array) {
    if (element.contains(schema_pointer) && element[schema_pointer].is_object()) {
      element[schema_pointer] = element[schema_pointer].dump();
    }
  }
  v1::GenerateRequest request;
  ParseJsonFlag(flag, OrderedJson{{field_name, *array}}.dump(), request);
  return request;
}

}  // namespace caravan
