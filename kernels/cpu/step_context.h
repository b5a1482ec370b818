#pragma once

#include <vector>

#include "kernels/cpu/adapters/adapter_runner.h"
#include "kernels/cpu/attention/paged_kv_pool.h"
#include "kernels/cpu/attention/plan.h"
#include "kernels/ops.h"
#include "kernels/sampled_tokens.h"

namespace caravan::cpu {

struct CpuStepContext : StepContext {
  // The same in every step of an executor.
  const ModelShape* shape = nullptr;
  std::vector<float*> worker_scratch;

  const Batch* batch = nullptr;
  const PagedKvPool* kv_pool = nullptr;
  SampledTokens sampled_tokens;
  AttentionPlan plan;                 // Covers all tokens.
  AttentionPlan sampled_plan;         // Covers the sampled tokens; built on demand.
  float* rope_table = nullptr;        // [max_num_tokens][2 * rope.num_pairs()]
  AdapterRunner* adapters = nullptr;  // Null unless a sequence has an adapter.
  std::vector<SampleResult> results;
};

}  // namespace caravan::cpu
