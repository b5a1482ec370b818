#include "server/api/openai/kv_transfer_params.h"

#include "absl/strings/str_cat.h"
#include "server/access/address.h"
#include "server/api/openai/json_text.h"
#include "server/engine/loaded_model.h"

namespace caravan {

void ReadKvTransferParams(FieldReader& root, const LoadedModel& model, OpenAiRequest& request) {
  root["kv_transfer_params"].ReadObject([&](FieldReader& params) {
    FieldReader remote_decode = params["do_remote_decode"];
    remote_decode.ReadValue(request.options.returns_kv_transfer_params);
    if (request.options.returns_kv_transfer_params) {
      if (model.kv_transfer_address.empty()) {
        remote_decode.SetError("requires a server that has `kv_transfer_address`");
      }
      if (request.options.stream) remote_decode.SetError("requires stream to be false");
    }

    bool has_remote_prefill = false;
    params["do_remote_prefill"].ReadValue(has_remote_prefill);
    if (has_remote_prefill) {
      HostPort peer;
      params["remote_host"].RequireValue().ReadValue(peer.host);
      params["remote_port"].RequireValue().ReadValue(peer.port);
      request.generation.kv_peer = FormatHostPort(peer);
    }

    std::string transfer_id;  // vllm-router generates one, but blocks are found by their contents.
    params["transfer_id"].ReadValue(transfer_id);
  });
}

void RemoveDecodeOnlyFields(OpenAiRequest& request) {
  request.options.logprobs.reset();
  request.options.prompt_logprobs.reset();
  request.generation.min_tokens = 0;
}

std::string FormatKvTransferParams(const LoadedModel& model) {
  const HostPort address = ParseHostPort(model.kv_transfer_address).value();
  return absl::StrCat(R"({"do_remote_prefill":true,"do_remote_decode":false,"remote_host":)",
                      QuoteJsonText(address.host), R"(,"remote_port":)", address.port, "}");
}

}  // namespace caravan
