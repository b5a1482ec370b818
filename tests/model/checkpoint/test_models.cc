#include "tests/model/checkpoint/test_models.h"

#include <stdexcept>

#include "base/files.h"
#include "model/checkpoint/random_model.h"

namespace caravan {

const std::filesystem::path& GetTinyModelDirectory() {
  static const TempDirectory directory;
  static const absl::Status status =
      WriteRandomModel({.config_json = GetShapeConfigJson("tiny").value()}, directory.path());
  if (!status.ok()) throw std::runtime_error(status.ToString());
  return directory.path();
}

std::vector<std::string> ListQuantizedFixtures() {
  return ListDirectory(GetTestDataPath("quantized")).value();
}

std::filesystem::path GetQuantizedFixtureDirectory(const std::string& name) {
  return GetTestDataPath("quantized") / name;
}

}  // namespace caravan
