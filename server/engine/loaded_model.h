#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvcache/tiers/block_identity.h"
#include "model/checkpoint/config.h"
#include "model/parallel/sharded_model.h"
#include "model/tokenizer/tokenizer.h"
#include "model/weight_plan.h"
#include "scheduler/bad_words/vocabulary_index.h"
#include "scheduler/options.h"
#include "server/engine/adapter_registry.h"
#include "server/engine/engine_options.h"

namespace caravan {

class ChatRenderer;

// A model that is ready to run, with its resolved options.
struct LoadedModel {
  // The maximum length of a prompt plus one output: max_seq_len, or the KV pool's capacity in
  // tokens if that is smaller and a sequence can fill it.
  int GetEffectiveMaxSeqLen() const {
    const KvCacheOptions& cache = scheduler_options.cache;
    if (cache.GetMaxBlocksPerSequence(scheduler_options.max_num_tokens) <=
        cache.num_device_blocks) {
      return max_seq_len;
    }
    return std::min(max_seq_len, cache.num_device_blocks * cache.tokens_per_block);
  }

  std::string name;
  std::filesystem::path directory;
  ModelConfig config;
  int max_seq_len = 0;
  DType kv_cache_dtype = DType::kBf16;
  WeightPlan weight_plan;
  std::string draft_name;  // Empty if there is no draft model.
  WeightPlan draft_weight_plan;
  int64_t kv_block_bytes = 0;         // Includes the draft model's.
  KvFingerprint kv_fingerprint = {};  // Valid if scheduler_options has a BlockDirectory.
  std::vector<std::string> kv_peers;  // As in EngineOptions, like kv_transfer_address.
  std::string kv_transfer_address;
  SchedulerOptions scheduler_options;
  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<const VocabularyIndex> vocabulary;
  std::shared_ptr<const ChatRenderer> chat_renderer;
  std::shared_ptr<AdapterRegistry> adapters = std::make_shared<AdapterRegistry>();
  std::shared_ptr<ShardedModel> sharded_model;
  std::shared_ptr<Runner> runner;  // Equal to `sharded_model`, unless a test replaces it.
};

// Finds or downloads the model, loads it on the device and allocates the KV pool.
absl::StatusOr<LoadedModel> LoadModel(const EngineOptions& options);

}  // namespace caravan
