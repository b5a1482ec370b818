// Fuzzes the wire format scan and request validation for both gRPC APIs. An accepted request must
// satisfy every precondition of the engine.

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "google/protobuf/stubs/logging.h"
#include "google/protobuf/text_format.h"
#include "server/api/inference/request.h"
#include "server/api/trtllm/request.h"
#include "server/api/wire_format.h"
#include "server/engine/request_id.h"
#include "server/engine/request_validator.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/request_checks.h"

namespace caravan {
namespace {

// Parses `input` as RpcCall does, and compares the wire format scan with the parsed message.
template <typename Request>
std::optional<Request> ScanAndParseRequest(absl::string_view input) {
  const absl::string_view request_id = FindStringField(Request::kRequestIdFieldNumber, input);
  CheckOrAbort(std::ranges::all_of(EncodeRequestId(request_id), absl::ascii_isprint));
  const absl::StatusOr<int64_t> parsed_bytes = EstimateParsedBytes(*Request::descriptor(), input);
  Request request;
  if (!parsed_bytes.ok() || !request.ParseFromArray(input.data(), input.size()))
    return std::nullopt;
  CheckOrAbort(request.request_id() == request_id);
  CheckOrAbort(request.SpaceUsedLong() <= *parsed_bytes);
  return request;
}

void CheckTranslatedRequest(const absl::StatusOr<GenerationRequest>& request,
                            const LoadedModel& model) {
  CheckRequestParams(request.ok() ? ValidateRequest(*request, model) : request.status(), model);
}

void FuzzRequest(absl::string_view input) {
  static const LoadedModel model = MakeModelWithoutWeights();
  const google::protobuf::LogSilencer log_silencer;
  if (const auto request = ScanAndParseRequest<v1::GenerateRequest>(input)) {
    CheckTranslatedRequest(TranslateGenerateRequest(*request), model);
  }
  if (const auto request = ScanAndParseRequest<trtllm::GenerateRequest>(input)) {
    CheckTranslatedRequest(TranslateTrtllmRequest(*request), model);
  }
}

template <typename Request>
std::string SerializeTextProto(const std::string& text) {
  Request request;
  CheckOrAbort(google::protobuf::TextFormat::ParseFromString(text, &request));
  return request.SerializeAsString();
}

std::vector<std::string> MakeRequestSeeds() {
  return {SerializeTextProto<v1::GenerateRequest>(R"(
            prompt: "Hello <|begin_of_text|>" max_tokens: 9 min_tokens: 1 n: 2 stop: "end"
            stop_token_ids: 3 bad_words: "no" logprobs: 1 prompt_logprobs: 2 priority: 0.5
            cache_salt: "s" add_special_tokens: false ignore_eos: true)"),
          SerializeTextProto<v1::GenerateRequest>(R"(
            prompt_token_ids: [1, 2, 3]
            sampling { temperature: 1 top_k: 5 top_p: 0.9 min_p: 0.1 seed: 1 presence_penalty: 1
                       repetition_penalty: 2 frequency_penalty: 1 logit_bias { key: 4 value: 1 } }
            retention { ranges { token_end: 1 priority: 9 duration_ms: 5 } ranges { token_start: 1 }
                        decode_priority: 1 decode_duration_ms: 2 })"),
          SerializeTextProto<v1::GenerateRequest>(R"(
            messages { role: "developer" content: "a" name: "b" }
            messages { role: "assistant" reasoning: "c"
                       tool_calls { id: "d" function { name: "f" arguments: '{"x": 1}' } } }
            messages { role: "tool" tool_call_id: "d" } parallel_tool_calls: false
            tools { type: "function" function { name: "f" strict: true parameters { struct_value {
              fields { key: "required" value { list_value { values { string_value: "x" } } } }
              fields { key: "maxProperties" value { number_value: 2 } } } } } }
            chat_template_kwargs { string_value: '{"open_block": true}' }
            tool_choice { string_value: "required" })"),
          SerializeTextProto<v1::GenerateRequest>(R"(
            messages { role: "assistant" content: "a" } continue_final_message: true
            tools { function { name: "f" } } constraint { json_schema: '{"type": "integer"}' })"),
          SerializeTextProto<v1::GenerateRequest>(R"(
            prompt: "a" max_tokens: 0 prompt_logprobs: 0 constraint { choices: ["a", "b"] })"),
          SerializeTextProto<trtllm::GenerateRequest>(R"(
            guided_decoding { guide_type: GUIDE_TYPE_REGEX guide: "a+" }
            request_id: "a" tokenized { input_token_ids: [1, 2] } max_tokens: 5 stop: "x" bad: "y"
            cache_salt_id: 7 output_config { logprobs: 1 prompt_logprobs: 1 }
            sampling_config { beam_width: 1 num_return_sequences: 2 top_p: 0.5 min_tokens: 1 })")};
}

}  // namespace

FuzzTarget MakeRequestTarget() { return {FuzzRequest, MakeRequestSeeds}; }

}  // namespace caravan
