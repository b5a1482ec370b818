#include "server/api/trtllm/request.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/api/proto_fields.h"

namespace caravan {
namespace {

using google::protobuf::FieldDescriptor;

absl::Status MakeUnsupportedError(absl::string_view feature) {
  return absl::UnimplementedError(absl::StrCat(feature, " is not supported"));
}

int SaturateToInt(uint32_t value) {
  return std::min<uint32_t>(value, std::numeric_limits<int>::max());
}

GenerationRequest TranslateSupportedFields(const trtllm::GenerateRequest& request) {
  const auto& prompt = request.tokenized().input_token_ids();
  const trtllm::SamplingConfig& sampling = request.sampling_config();
  return {.prompt_token_ids = {prompt.begin(), prompt.end()},
          .max_tokens = SaturateToInt(request.max_tokens()),
          .min_tokens = SaturateToInt(sampling.min_tokens()),
          .ignore_eos = request.ignore_eos(),
          .n = std::max(SaturateToInt(sampling.num_return_sequences()), 1),
          .stop = {request.stop().begin(), request.stop().end()},
          .stop_token_ids = {request.stop_token_ids().begin(), request.stop_token_ids().end()},
          .bad_words = {request.bad().begin(), request.bad().end()},
          .logprobs = GET_OPTIONAL_FIELD(request.output_config(), logprobs),
          .prompt_logprobs = GET_OPTIONAL_FIELD(request.output_config(), prompt_logprobs),
          .cache_salt = request.has_cache_salt_id() ? absl::StrCat(request.cache_salt_id()) : "",
          .sampling = TranslateCommonSamplingFields(sampling),
          .adapter_id = request.has_lora_config() ? std::optional(request.lora_config().task_id())
                                                  : std::nullopt};
}

absl::StatusOr<std::optional<Constraint>> TranslateGuidedDecoding(
    const trtllm::GuidedDecodingParams& params) {
  using Params = trtllm::GuidedDecodingParams;
  const auto make_constraint = [&](Constraint::Kind kind) {
    return Constraint{.kind = kind, .text = params.guide(), .field = "guided_decoding.guide"};
  };
  switch (params.guide_type()) {
    case Params::GUIDE_TYPE_UNSPECIFIED:
    case Params::GUIDE_TYPE_JSON:
      if (!params.guide().empty()) {
        return InvalidArgument("guided_decoding.guide has %d bytes, but must be empty for %s",
                               params.guide().size(), Params::GuideType_Name(params.guide_type()));
      }
      if (params.guide_type() == Params::GUIDE_TYPE_UNSPECIFIED) return std::nullopt;
      return make_constraint(Constraint::Kind::kJsonObject);
    case Params::GUIDE_TYPE_JSON_SCHEMA:
      return make_constraint(Constraint::Kind::kJsonSchema);
    case Params::GUIDE_TYPE_REGEX:
      return make_constraint(Constraint::Kind::kRegex);
    case Params::GUIDE_TYPE_EBNF_GRAMMAR:
      return make_constraint(Constraint::Kind::kGrammar);
    case Params::GUIDE_TYPE_STRUCTURAL_TAG:
      return MakeUnsupportedError("guided_decoding.guide_type GUIDE_TYPE_STRUCTURAL_TAG");
    default:
      return MakeUnsupportedError(absl::StrCat("guided_decoding.guide_type ", params.guide_type()));
  }
}

}  // namespace

absl::Status CheckFieldsSupported(const google::protobuf::Message& request) {
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  if (const auto& unknown_fields = reflection.GetUnknownFields(request); !unknown_fields.empty()) {
    return MakeUnsupportedError(absl::StrFormat("field %d of %s", unknown_fields.field(0).number(),
                                                request.GetDescriptor()->full_name()));
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(request, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->options().GetExtension(trtllm::refused)) {
      return MakeUnsupportedError(field->full_name());
    }
    // No request has a repeated message field.
    if (field->message_type() != nullptr) {
      RETURN_IF_ERROR(CheckFieldsSupported(reflection.GetMessage(request, field)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<GenerationRequest> TranslateTrtllmRequest(const trtllm::GenerateRequest& request) {
  RETURN_IF_ERROR(CheckFieldsSupported(request));
  if (const int width = request.sampling_config().beam_width(); width != 0 && width != 1) {
    return MakeUnsupportedError(absl::StrCat("a beam_width of ", width));
  }
  if (request.tokenized().input_token_ids().empty()) {
    return InvalidArgument("tokenized.input_token_ids is empty");
  }
  // Here 0 means that the field is unset, and not that the request only scores its prompt.
  if (request.max_tokens() == 0) return InvalidArgument("max_tokens is 0, but must be 1 or more");
  GenerationRequest result = TranslateSupportedFields(request);
  ASSIGN_OR_RETURN(result.constraint, TranslateGuidedDecoding(request.guided_decoding()));
  return result;
}

}  // namespace caravan
