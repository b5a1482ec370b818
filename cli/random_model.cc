#include "model/checkpoint/random_model.h"

#include <map>
#include <memory>
#include <string>

#include "CLI/CLI.hpp"
#include "base/files.h"
#include "base/status.h"
#include "cli/commands.h"

namespace caravan {
namespace {

const std::map<std::string, DType> kDTypeByName = {
    {"bf16", DType::kBf16}, {"fp16", DType::kFp16}, {"fp32", DType::kFp32}};

struct RandomModelFlags {
  std::string shape_name;
  std::string config_file;
  std::string dtype_name = "bf16";
  std::string output_directory;
  RandomModelOptions options;
};

absl::Status RunRandomModelCommand(const RandomModelFlags& flags) {
  RandomModelOptions options = flags.options;
  options.dtype = kDTypeByName.at(flags.dtype_name);
  ASSIGN_OR_RETURN(options.config_json, flags.config_file.empty()
                                            ? GetShapeConfigJson(flags.shape_name)
                                            : ReadFile(flags.config_file));
  return WriteRandomModel(options, flags.output_directory);
}

}  // namespace

CommandHandler DefineRandomModelCommand(CLI::App& app) {
  const auto flags = std::make_shared<RandomModelFlags>();
  CLI::App* const size_group = app.add_option_group("Sizes")->require_option(1);
  size_group->add_option("--shape", flags->shape_name, "135M, 1.1B, 8B or tiny");
  size_group->add_option("--config", flags->config_file, "A supported config.json")
      ->type_name("FILE");
  app.add_option("--dtype", flags->dtype_name, "Data type of the stored weights")
      ->check(CLI::IsMember(kDTypeByName))
      ->capture_default_str();
  app.add_option("--shards", flags->options.num_shards, "Number of safetensors files")
      ->capture_default_str();
  app.add_option("--seed", flags->options.seed, "Seed for the weights")->capture_default_str();
  app.add_option("DIRECTORY", flags->output_directory, "The output directory")->required();
  return [flags] { return RunRandomModelCommand(*flags); };
}

}  // namespace caravan
