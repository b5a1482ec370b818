#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cli/batch/line_reader.h"
#include "server/api/openai/endpoint.h"

namespace caravan {

// The parameters of a plain prompt that does not set its own.
struct PlainPromptDefaults {
  int max_tokens = 0;
  // If unset, 0, or 1 for a prompt that sets top_k, top_p, min_p or seed.
  std::optional<double> temperature;
};

struct BatchRequest {
  std::string custom_id_json;  // A JSON string or integer; "line-N" if the line has no custom_id.
  OpenAiEndpoint endpoint = OpenAiEndpoint::kCompletions;
  absl::StatusOr<std::string> body;  // JSON text, or the reason why the line is invalid.
};

// Accepts {"custom_id", "method", "url", "body"}, as in OpenAI's batch files, or a plain prompt: a
// JSON string, or a request's body with an optional "custom_id".
BatchRequest ParseBatchRequest(const FileLine& line, const PlainPromptDefaults& defaults);

}  // namespace caravan
