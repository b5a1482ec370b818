#pragma once

#include <memory>
#include <vector>

#include "model/decoder.h"
#include "tests/model/checkpoint/test_models.h"
#include "tests/scheduler/scheduler_harness.h"

namespace caravan {

inline const SchedulerOptions kTinySchedulerOptions = {
    .max_batch_size = 16,
    .max_num_tokens = 48,
    .cache = {.num_device_blocks = 128, .tokens_per_block = 16}};

// The tiny model on one device, under a scheduler.
struct TinyModelHarness {
  explicit TinyModelHarness(std::unique_ptr<Device> opened_device,
                            const SchedulerOptions& options = kTinySchedulerOptions)
      : device(std::move(opened_device)),
        config(LoadModelConfig(GetTinyModelDirectory()).value()),
        decoder(LlamaDecoder::Load(config, *Checkpoint::Open(GetTinyModelDirectory()).value(),
                                   {.limits = {.max_num_tokens = options.max_num_tokens,
                                               .max_num_sequences = options.max_batch_size,
                                               .max_num_samples = options.max_num_samples(),
                                               .max_seq_len = 512},
                                    .kv = {.tokens_per_block = options.cache.tokens_per_block}},
                                   *device)
                    .value()),
        vocabulary(std::vector<VocabularyToken>(config.vocab_size)),
        scheduler(options, *decoder, /*tokenizer=*/nullptr, vocabulary) {
    EXPECT_OK(decoder->AllocateKvCache(options.cache.num_device_blocks));
  }

  // The requests finish in different steps, so the steps use several graphs. The first request
  // crosses a KV segment boundary.
  static std::vector<RequestParams> MakeRequests() {
    std::vector<RequestParams> requests;
    requests.reserve(10);
    for (int i = 0; i < 10; ++i) {
      requests.push_back({.prompt = MakeRandomTokens(i == 0 ? 245 : 1 + 5 * i, i, 256),
                          .max_tokens = 30 - 2 * i,
                          .num_sequences = i == 4 ? 2 : 1,
                          .num_logprobs = 0,
                          .sampling = {.temperature = i % 2 == 0 ? 1.0F : 0.0F, .seed = 7}});
    }
    return requests;
  }

  std::vector<GenerationResult> RunBatched(const std::vector<RequestParams>& requests) {
    std::vector<const RecordedResponse*> responses;
    responses.reserve(requests.size());
    for (const RequestParams& request : requests)
      responses.push_back(&scheduler.AddRequest(request));
    scheduler.RunUntilIdle();
    std::vector<GenerationResult> results;
    results.reserve(responses.size());
    for (const RecordedResponse* response : responses) results.push_back(response->result);
    return results;
  }

  const std::unique_ptr<Device> device;
  const ModelConfig config;
  const std::unique_ptr<LlamaDecoder> decoder;
  const VocabularyIndex vocabulary;  // The tokens have no text.
  SchedulerHarness scheduler;
};

}  // namespace caravan
