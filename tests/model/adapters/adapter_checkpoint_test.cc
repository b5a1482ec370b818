#include "model/adapters/adapter_checkpoint.h"

#include <sys/stat.h>

#include <cmath>

#include "base/files.h"
#include "model/adapters/adapter_config.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/file_names.h"
#include "tests/model/adapters/adapter_files.h"
#include "tests/model/checkpoint/test_models.h"

namespace caravan {
namespace {

constexpr char kAdaptedModule[] = "model.layers.1.self_attn.q_proj";
constexpr char kQueryTensorA[] = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight";

class AdapterCheckpointTest : public testing::Test {
 protected:
  absl::StatusOr<AdapterCheckpoint> ParseFiles(const std::string& config_patch = "{}") const {
    Json config = files_.config;
    config.merge_patch(Json::parse(config_patch));
    return AdapterCheckpoint::Parse(config.dump(), files_.SerializeTensors(), model_,
                                    GetTinyModelDirectory());
  }

  const ModelConfig model_ = LoadModelConfig(GetTinyModelDirectory()).value();
  AdapterFiles files_ = AdapterFiles::MakeRandom(model_, {"q_proj", "down_proj"}, 4, /*seed=*/1);
};

TEST_F(AdapterCheckpointTest, RejectsEachConfigKeyThatChangesTheOutputByName) {
  for (const std::string entry : {R"("use_dora": true)",
                                  R"("modules_to_save": ["norm"])",
                                  R"("bias": "all")",
                                  R"("lora_bias": true)",
                                  R"("layer_replication": [[0, 2]])",
                                  R"("use_qalora": true)",
                                  R"("alora_invocation_tokens": [1])",
                                  R"("trainable_token_indices": [1])",
                                  R"("target_parameters": ["w"])",
                                  R"("init_lora_weights": "pissa_niter_4")",
                                  R"("init_lora_weights": "olora")",
                                  R"("peft_type": "IA3")",
                                  R"("task_type": "SEQ_CLS")",
                                  R"("future_option": 1)",
                                  R"("r": 0)",
                                  R"("r": 513)",
                                  R"("lora_alpha": "16")",
                                  R"("rank_pattern": {"q_proj": 1.5})",
                                  R"("alpha_pattern": {"[": 1})",
                                  R"("target_modules": null)",
                                  R"("target_modules": "[")",
                                  R"("use_rslora": 1)",
                                  R"("layers_to_transform": [-1])"}) {
    const std::string key = entry.substr(1, entry.find('"', 1) - 1);
    EXPECT_ERROR(ParseFiles("{" + entry + "}"), kInvalidArgument, "adapter_config.json: " + key);
  }
}

TEST_F(AdapterCheckpointTest, AcceptsDisabledOptionsAndTrainingSettings) {
  EXPECT_OK(ParseFiles(R"({"use_dora": false, "modules_to_save": [], "future_option": {},
      "lora_dropout": 0.1, "init_lora_weights": "gaussian", "base_model_name_or_path": "a/b"})"));
}

TEST(AdapterConfigTest, FirstMatchingPatternInFileOrderSetsRankAndScale) {
  const AdapterConfig config = AdapterConfig::Parse(R"({"peft_type": "LORA", "r": 8,
      "lora_alpha": 32, "use_rslora": true, "target_modules": "all-linear",
      "exclude_modules": ["0.mlp.up_proj"], "alpha_pattern": {"proj": 1, "k_proj": 2},
      "rank_pattern": {"q_proj": 4, ".*_proj": 16}})")
                                   .value();
  const auto query = config.FindModuleSettings(kAdaptedModule).value().value();
  EXPECT_EQ(query.rank, 4);
  EXPECT_EQ(query.scale, 16);
  const auto key = config.FindModuleSettings("model.layers.0.self_attn.k_proj").value().value();
  EXPECT_EQ(key.rank, 16);
  EXPECT_EQ(key.scale, 0.5);
  EXPECT_FALSE(config.FindModuleSettings("model.layers.0.mlp.up_proj").value());
  EXPECT_TRUE(config.FindModuleSettings("model.layers.10.mlp.up_proj").value());
  EXPECT_FALSE(config.FindModuleSettings("lm_head").value());
}

TEST_F(AdapterCheckpointTest, TensorsMustMatchTheConfigAndTheModel) {
  EXPECT_ERROR(ParseFiles(R"({"r": 8})"), kInvalidArgument, "has shape [4, 128], but");
  EXPECT_ERROR(ParseFiles(R"({"layers_to_transform": 0})"), kInvalidArgument,
               "layers.1.mlp.down_proj.lora_A.weight is not the lora_A or lora_B");
  EXPECT_ERROR(ParseFiles(R"({"target_modules": "all-linear"})"), kInvalidArgument,
               "k_proj.lora_A.weight is missing");
  EXPECT_ERROR(ParseFiles(R"({"target_modules": ["embed_tokens"]})"), kInvalidArgument,
               "includes model.embed_tokens, but only linear layers");
  files_.tensors["base_model.model.model.norm.weight"] = {{1}, {1}};
  EXPECT_ERROR(ParseFiles(), kInvalidArgument, "model.norm.weight is not the lora_A or lora_B");
  files_.tensors[kQueryTensorA].values[130] = NAN;
  EXPECT_ERROR(ParseFiles(), kInvalidArgument,
               "lora_A.weight has a value that is not finite in row 1");
  files_.tensors[kQueryTensorA].dtype_name = "I32";
  EXPECT_ERROR(ParseFiles(), kInvalidArgument, "has dtype I32");
  files_.tensors.clear();
  EXPECT_ERROR(ParseFiles(R"({"target_modules": ["c_attn"]})"), kInvalidArgument,
               "matches no linear layer");
}

TEST_F(AdapterCheckpointTest, AcceptsOnlyAnUnchangedCopyOfTheLmHead) {
  const auto base = Checkpoint::Open(GetTinyModelDirectory()).value();
  const TensorView lm_head =
      base->GetMatrix("lm_head.weight", model_.vocab_size, model_.hidden_size).value();
  AdapterFiles::Tensor& copy = files_.tensors["base_model.model.lm_head.base_layer.weight"];
  copy = {{lm_head.num_rows, lm_head.num_columns},
          std::vector<float>(lm_head.num_rows * lm_head.num_columns)};
  for (int row = 0; row < lm_head.num_rows; ++row) {
    lm_head.ReadRow(row, &copy.values[row * lm_head.num_columns]);
  }
  EXPECT_OK(ParseFiles());
  copy.values.back() += 1;
  EXPECT_ERROR(ParseFiles(), kInvalidArgument, "base_layer.weight differs from the base model's");
}

TEST_F(AdapterCheckpointTest, DigestDependsOnlyOnWeightsAndScaling) {
  const std::string digest = ParseFiles().value().digest();
  EXPECT_EQ(ParseFiles(R"({"lora_dropout": 0.5})").value().digest(), digest);
  EXPECT_NE(ParseFiles(R"({"lora_alpha": 5})").value().digest(), digest);
  EXPECT_NE(ParseFiles(R"({"use_rslora": true})").value().digest(), digest);
  files_.tensors[kQueryTensorA].values.back() += 1;
  EXPECT_NE(ParseFiles().value().digest(), digest);
}

TEST_F(AdapterCheckpointTest, ErrorNamesTheMissingOrInvalidFile) {
  const TempDirectory directory;
  const auto read_adapter = [&] {
    return AdapterCheckpoint::Read(directory.path(), model_, GetTinyModelDirectory());
  };
  const std::filesystem::path weights_path = directory.path() / kAdapterWeightsFile;
  EXPECT_ERROR(read_adapter(), kInvalidArgument, "has no adapter_config.json");
  ASSERT_OK(files_.WriteToDirectory(directory.path()));
  EXPECT_EQ(read_adapter().value().max_rank(), 4);
  std::filesystem::resize_file(weights_path, 20);
  EXPECT_ERROR(read_adapter(), kInvalidArgument,
               "adapter_model.safetensors: the file is truncated");
  ASSERT_OK(RenameFile(weights_path, directory.path() / "adapter_model.bin"));
  EXPECT_ERROR(read_adapter(), kInvalidArgument, "adapter_model.bin is a PyTorch pickle");
  ASSERT_EQ(mkfifo(weights_path.c_str(), 0600), 0);
  EXPECT_ERROR(read_adapter(), kInvalidArgument, "regular file");
}

}  // namespace
}  // namespace caravan
