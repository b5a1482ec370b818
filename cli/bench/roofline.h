#pragma once

#include <vector>

#include "base/dtype.h"
#include "cli/bench/workload.h"
#include "kernels/cpu/runtime/peak_rates.h"
#include "model/checkpoint/config.h"

namespace caravan {

struct RooflineModel {
  ModelConfig config;
  DType weight_dtype = DType::kBf16;  // kBf16, kInt8 or kInt4. With kInt4, the LM head is int8.
};

// A measurement of the machine, and the throughput bound that it implies for one workload.
struct Roofline {
  cpu::PeakRates peak_rates;
  double output_tokens_per_second;
  double prompt_tokens_per_second;
  double gemm_operations_per_second;  // The one of `peak_rates` that applies to the weight dtype.
};

// Returns the throughput of an ideal server that decodes one token per client in each step. It
// prefills each distinct prefix once, at the peak operation rate. In decode, the GEMMs and the
// attention each take the maximum of their compute time and their memory read time. A text prompt
// counts as `text_prompt_length` tokens that no other prompt shares.
Roofline ComputeRoofline(const RooflineModel& model, const cpu::PeakRates& peak_rates,
                         std::vector<BenchmarkRequest> requests, int num_clients,
                         double text_prompt_length = 0);

}  // namespace caravan
