#include "tests/integration/control_client.h"

namespace caravan {

EngineOptions MakeCpuOptions() {
  EngineOptions options = MakeTinyOptions();
  options.device = DeviceType::kCpu;
  // On a loaded machine, tiny steps are slow with more than one thread per shard.
  options.num_threads = GetTestShardCount();
  return options;
}

std::unique_ptr<v1::Control::Stub> CreateControlStub(const TestServer& server) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return v1::Control::NewStub(CreateTestChannel(server.addresses().control, arguments));
}

v1::GetServerStateResponse GetServerState(const TestServer& server, int64_t first_request_id) {
  grpc::ClientContext context;
  v1::GetServerStateRequest request;
  request.set_first_request_id(first_request_id);
  v1::GetServerStateResponse state;
  EXPECT_OK(FromGrpcStatus(CreateControlStub(server)->GetServerState(&context, request, &state)));
  return state;
}

v1::GenerateRequest MakeBlockAlignedRequest(int seed, int num_blocks, int max_tokens) {
  v1::GenerateRequest request = ParseTextRequest("ignore_eos: true");
  request.set_max_tokens(max_tokens);
  for (int i = 0; i < num_blocks * kTinyTokensPerBlock; ++i) {
    request.add_prompt_token_ids(i < kTinyTokensPerBlock ? 7 : (seed + i) % 256);
  }
  return request;
}

}  // namespace caravan
