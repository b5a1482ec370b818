#include "server/api/trtllm/service.h"

#include <memory>
#include <utility>

#include "server/api/generation_responder.h"
#include "server/api/kv_event_responder.h"
#include "server/api/trtllm/events.h"
#include "server/api/trtllm/request.h"
#include "server/api/trtllm/response.h"
#include "server/grpc/rpc_loop.h"

namespace caravan {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr size_t kZipChunkBytes = 256 << 10;

using TrtllmResponder = GenerationResponder<TrtllmResponseBuilder>;

class TokenizerZipResponder final : public Responder<trtllm::GetTokenizerChunk> {
 public:
  // `zip` must outlive the responder.
  explicit TokenizerZipResponder(const TokenizerZip& zip) : zip_(zip) {}

  PollResult Poll() override {
    trtllm::GetTokenizerChunk chunk;
    chunk.set_data(zip_.bytes.substr(offset_, kZipChunkBytes));
    offset_ += kZipChunkBytes;
    if (offset_ < zip_.bytes.size()) return {std::move(chunk)};
    chunk.set_sha256(zip_.sha256_hex);
    return {std::move(chunk), absl::OkStatus()};
  }

 private:
  const TokenizerZip& zip_;
  size_t offset_ = 0;
};

}  // namespace

// Registers a request in open_requests_ while its call is open, so that Abort can cancel it.
class TrtllmService::AbortableResponder final : public Responder<trtllm::GenerateResponse> {
 public:
  AbortableResponder(TrtllmService& service, const CallContext& call,
                     std::unique_ptr<TrtllmResponder> responder)
      : service_(service), responder_(std::move(responder)) {
    const absl::MutexLock lock(&service_.mutex_);
    entry_ = service_.open_requests_.emplace(std::pair(call.tenant, call.request_id),
                                             responder_->request_id());
  }

  ~AbortableResponder() override {
    const absl::MutexLock lock(&service_.mutex_);
    service_.open_requests_.erase(entry_);
  }

  PollResult Poll() override { return responder_->Poll(); }

 private:
  TrtllmService& service_;
  const std::unique_ptr<TrtllmResponder> responder_;
  OpenRequestMap::iterator entry_;
};

TrtllmService::TrtllmService(const ServiceContext& context)
    : RpcService("trtllm.TrtllmService"), context_(context) {
  AddResponderMethod("Generate", CallKind::kGeneration, &TrtllmService::HandleGenerate);
  AddResponderMethod("SubscribeKvEvents", CallKind::kSubscription,
                     &TrtllmService::HandleSubscribeKvEvents);
  AddResponderMethod("GetTokenizer", CallKind::kQuery, &TrtllmService::HandleGetTokenizer);
  AddQueryMethod("Abort", &TrtllmService::HandleAbort);
  AddQueryMethod("GetModelInfo", &TrtllmService::HandleGetModelInfo);
  AddQueryMethod("GetServerInfo", &TrtllmService::HandleGetServerInfo);
  AddQueryMethod("HealthCheck", &TrtllmService::HandleHealthCheck, CallKind::kHealthCheck);
}

StatusOrResponder<trtllm::GenerateResponse> TrtllmService::HandleGenerate(
    const trtllm::GenerateRequest& request, CallContext& call) {
  ASSIGN_OR_RETURN(const GenerationRequest generation_request, TranslateTrtllmRequest(request));
  ASSIGN_OR_RETURN(ValidatedRequest validated,
                   PrepareRequest(generation_request, context_.model, call));
  TrtllmResponseBuilder builder(request, validated.params);
  const DeliveryMode mode =
      request.streaming() ? DeliveryMode::kStreaming : DeliveryMode::kOnCompletion;
  ASSIGN_OR_RETURN(std::unique_ptr<TrtllmResponder> responder,
                   TrtllmResponder::SubmitRequest(context_.engine, std::move(validated),
                                                  std::move(builder), mode, call));
  return std::make_unique<AbortableResponder>(*this, call, std::move(responder));
}

StatusOrResponder<trtllm::KvEventBatch> TrtllmService::HandleSubscribeKvEvents(
    const trtllm::SubscribeKvEventsRequest& request, CallContext& call) {
  RETURN_IF_ERROR(CheckFieldsSupported(request));
  return KvEventResponder<trtllm::KvEventBatch>::Subscribe(
      context_, loop(), request.start_sequence_number(), call.tenant, BuildTrtllmEventBatch,
      call.wake);
}

StatusOrResponder<trtllm::GetTokenizerChunk> TrtllmService::HandleGetTokenizer(
    const trtllm::GetTokenizerRequest& request, CallContext& /*call*/) {
  RETURN_IF_ERROR(CheckFieldsSupported(request));
  std::call_once(tokenizer_zip_once_, [this] {
    tokenizer_zip_ = CreateTokenizerZip(context_.model.tokenizer->files());
  });
  RETURN_IF_ERROR(tokenizer_zip_.status());
  return std::make_unique<TokenizerZipResponder>(*tokenizer_zip_);
}

absl::Status TrtllmService::HandleAbort(const trtllm::AbortRequest& request, CallContext& call,
                                        trtllm::AbortResponse& response) {
  RETURN_IF_ERROR(CheckFieldsSupported(request));
  const absl::MutexLock lock(&mutex_);
  const auto [begin, end] = open_requests_.equal_range({call.tenant, request.request_id()});
  for (auto entry = begin; entry != end; ++entry) context_.engine.CancelRequest(entry->second);
  response.set_success(begin != end);
  if (begin == end) response.set_message("this tenant has no open call with this request_id");
  return absl::OkStatus();
}

absl::Status TrtllmService::HandleHealthCheck(const trtllm::HealthCheckRequest& request,
                                              CallContext& /*call*/,
                                              trtllm::HealthCheckResponse& response) {
  const absl::Status serving_status = loop().policy().admission().GetServingStatus();
  response.set_status(serving_status.ok() ? "OK" : std::string(serving_status.message()));
  return CheckFieldsSupported(request);
}

absl::Status TrtllmService::HandleGetModelInfo(const trtllm::GetModelInfoRequest& request,
                                               CallContext& /*call*/,
                                               trtllm::GetModelInfoResponse& response) {
  const LoadedModel& model = context_.model;
  response.set_model_id(model.name);
  response.set_max_input_len(model.GetEffectiveMaxSeqLen() - 1);
  response.set_max_seq_len(model.GetEffectiveMaxSeqLen());
  response.set_max_batch_size(model.scheduler_options.max_batch_size);
  response.set_vocab_size(model.config.vocab_size);
  response.set_hidden_size(model.config.hidden_size);
  response.set_num_layers(model.config.num_layers);
  response.set_num_heads(model.config.num_heads);
  return CheckFieldsSupported(request);
}

absl::Status TrtllmService::HandleGetServerInfo(const trtllm::GetServerInfoRequest& request,
                                                CallContext& /*call*/,
                                                trtllm::GetServerInfoResponse& response) {
  response.set_version(CARAVAN_VERSION);
  response.set_backend("caravan");
  response.set_tensor_parallel_size(context_.model.sharded_model->num_shards());
  response.set_pipeline_parallel_size(1);
  response.set_context_parallel_size(1);
  response.set_world_size(context_.model.sharded_model->num_shards());
  return CheckFieldsSupported(request);
}

}  // namespace caravan
