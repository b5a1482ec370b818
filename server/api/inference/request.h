#pragma once

#include "absl/status/statusor.h"
#include "caravan/v1/inference.pb.h"
#include "server/engine/generation_request.h"

namespace caravan {

absl::StatusOr<GenerationRequest> TranslateGenerateRequest(const v1::GenerateRequest& request);

}  // namespace caravan
