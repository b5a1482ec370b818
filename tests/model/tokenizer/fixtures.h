#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "model/tokenizer/tokenizer.h"
#include "tests/support/testing.h"

namespace caravan {

// Returns the tokenizer.json of the fixture `name`. `changes` maps JSON pointers to new values, and
// a null value removes the member.
inline Json ReadFixture(const std::string& name, const Json& changes = Json::object()) {
  Json file = ReadJsonFile(GetTestDataPath("tokenizers/" + name + "/tokenizer.json")).value();
  for (const auto& [path, value] : changes.items()) {
    const Json::json_pointer pointer(path);
    file[pointer] = value;
    if (value.is_null()) file[pointer.parent_pointer()].erase(pointer.back());
  }
  return file;
}

inline absl::StatusOr<std::unique_ptr<Tokenizer>> LoadFixture(const std::string& name,
                                                              const Json& changes = Json::object(),
                                                              TokenizerFiles other_files = {}) {
  other_files["tokenizer.json"] = ReadFixture(name, changes).dump();
  return Tokenizer::Create(std::move(other_files));
}

}  // namespace caravan
