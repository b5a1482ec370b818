#pragma once

// Utilities for the tests of the control port.

#include <chrono>
#include <future>
#include <memory>

#include "caravan/v1/control.grpc.pb.h"
#include "tests/integration/test_server.h"

namespace caravan {

// For tests that count iterations, which differ on a GPU because the GPU overlaps steps.
EngineOptions MakeCpuOptions();

// Opens a separate connection with a small flow-control window, so that an unread stream soon
// stalls.
std::unique_ptr<v1::Control::Stub> CreateControlStub(const TestServer& server);

v1::GetServerStateResponse GetServerState(const TestServer& server, int64_t first_request_id = 0);

// The prompt fills `num_blocks` blocks. All prompts share their first block, and prompts with the
// same `seed` share all blocks.
v1::GenerateRequest MakeBlockAlignedRequest(int seed, int num_blocks, int max_tokens = 1);

// Allows steps until `call` returns. For an RPC that waits for the engine after BlockSteps.
template <typename Call>
auto CallWhileStepping(TestServer& server, Call call) {
  auto result = std::async(std::launch::async, call);
  server.StepUntil([&](const IterationStats&) {
    return result.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
  });
  return result.get();
}

}  // namespace caravan
