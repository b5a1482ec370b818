#pragma once

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "server/engine/generation_request.h"
#include "trtllm/service.pb.h"

namespace caravan {

// Returns UNIMPLEMENTED, naming the field, if `request` sets an unknown field or one that has the
// `refused` option.
absl::Status CheckFieldsSupported(const google::protobuf::Message& request);

// Applies CheckFieldsSupported and the other checks that are specific to this protocol.
absl::StatusOr<GenerationRequest> TranslateTrtllmRequest(const trtllm::GenerateRequest& request);

}  // namespace caravan
