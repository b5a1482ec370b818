#pragma once

// vLLM's `kv_transfer_params`, which a disaggregating router sends to the prefill worker and then
// relays from its response to the decode worker. See docs/disaggregation.md.

#include <string>

#include "server/api/openai/field_reader.h"
#include "server/api/openai/request.h"

namespace caravan {

// Requires request.options.stream.
void ReadKvTransferParams(FieldReader& root, const LoadedModel& model, OpenAiRequest& request);

// For a prefill worker, whose output the router discards. vllm-router would merge its
// log-probabilities into the decode worker's, which are complete, and adds a min_tokens that can
// conflict with a constraint.
void RemoveDecodeOnlyFields(OpenAiRequest& request);

// Returns the JSON object with which a decode worker loads from this server.
std::string FormatKvTransferParams(const LoadedModel& model);

}  // namespace caravan
