#pragma once

// The fixtures of tests/data/reference, which tests/model/make_reference.py generates.

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "base/json.h"
#include "model/checkpoint/random_model.h"
#include "tests/support/testing.h"

namespace caravan {

inline Json ReadFixture(const std::string& name) {
  return ReadJsonFile(GetTestDataPath("reference") / (name + ".json")).value();
}

// The names of all fixtures except default_model.
inline std::vector<std::string> ListRandomModelFixtures() {
  std::vector<std::string> names;
  for (const auto& file : std::filesystem::directory_iterator(GetTestDataPath("reference"))) {
    if (file.path().stem() != "default_model") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

inline void WriteFixtureModel(const Json& fixture, const std::filesystem::path& directory) {
  const std::string dtype = fixture["dtype"];
  ASSERT_OK(WriteRandomModel({.config_json = fixture["config"].dump(),
                              .dtype = dtype == "bf16"   ? DType::kBf16
                                       : dtype == "fp16" ? DType::kFp16
                                                         : DType::kFp32,
                              .num_shards = fixture["shards"],
                              .seed = fixture["seed"]},
                             directory));
}

}  // namespace caravan
