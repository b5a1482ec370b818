#include "tests/model/adapters/adapter_files.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/files.h"
#include "base/numbers.h"
#include "base/status.h"
#include "model/checkpoint/file_names.h"
#include "tests/model/checkpoint/safetensors_writer.h"

namespace caravan {

AdapterFiles AdapterFiles::MakeRandom(const ModelConfig& model,
                                      const std::vector<std::string>& targets, int rank,
                                      uint64_t seed) {
  AdapterFiles files = {
      .config = {
          {"peft_type", "LORA"}, {"r", rank}, {"lora_alpha", rank}, {"target_modules", targets}}};
  uint64_t counter = Mix64(seed);
  const auto add_tensor = [&](const std::string& name, int num_rows, int num_columns) {
    Tensor& tensor = files.tensors["base_model.model." + name];
    tensor = {{num_rows, num_columns}, std::vector<float>(num_rows * num_columns)};
    for (float& value : tensor.values) {
      value = (2 * ToUniformFloat(Mix64(counter++)) - 1) / std::sqrt(num_columns);
    }
  };
  for (const MatrixModule& module : model.ListMatrixModules()) {
    const std::string& name = module.name;
    if (!std::ranges::contains(targets, name.substr(name.rfind('.') + 1))) continue;
    int num_inputs = model.hidden_size;
    int num_outputs = module.num_parameters / num_inputs;
    if (name.ends_with("o_proj") || name.ends_with("down_proj")) std::swap(num_inputs, num_outputs);
    add_tensor(name + ".lora_A.weight", rank, num_inputs);
    add_tensor(name + ".lora_B.weight", num_outputs, rank);
  }
  return files;
}

std::string AdapterFiles::SerializeTensors() const {
  Json header = Json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t offset = data.size();
    data.append(reinterpret_cast<const char*>(tensor.values.data()),
                tensor.values.size() * sizeof(float));
    header[name] = {{"dtype", tensor.dtype_name},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, data.size()}}};
  }
  return MakeSafetensorsFile(header.dump(), data);
}

absl::Status AdapterFiles::WriteToDirectory(const std::filesystem::path& directory) const {
  RETURN_IF_ERROR(CreateDirectories(directory));
  RETURN_IF_ERROR(WriteFile(directory / kAdapterConfigFile, config.dump()));
  return WriteFile(directory / kAdapterWeightsFile, SerializeTensors());
}

}  // namespace caravan
