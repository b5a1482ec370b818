// Device selection, start-up, memory planning and fault handling, on the emulated GPU.

#include <string>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/json.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "model/checkpoint/random_model.h"
#include "tests/integration/test_server.h"
#include "tests/system/process.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Keeps the warm-up short.
const std::string kSmallServerFlags = "--kv-cache-blocks 9 --max-num-tokens 16 ";

class EmulatedGpuTest : public testing::Test {
 protected:
  // The emulation starts to fail once this file exists.
  const TempDirectory directory_;
  const std::string trigger_path_ = directory_.path() / "trigger";

 private:
  const ScopedEnv module_{"CARAVAN_CUDA_MODULE", CARAVAN_EMULATED_MODULE};
};
LABEL_SUITE(EmulatedGpuTest, kEmulatedOnlyLabel, kNeedsBuildDirectoryLabel);

TEST_F(EmulatedGpuTest, AutoSelectsTheGpuAndAllocatesMostOfItsMemory) {
  const ScopedEnv memory("CARAVAN_EMULATED_MIB", "700");
  Process server(MakeServeArguments("--deterministic"));
  EXPECT_THAT(ReadStartupLog(server),
              AllOf(HasSubstr("Using the GPU"),
                    HasSubstr("on Emulated GPU, 700 MiB, compute capability 8.0, deterministic"),
                    testing::ContainsRegex("KV pool: .* \\(5[0-9] MiB\\)")));
  EXPECT_EQ(server.Stop().exit_code, 0);
}

TEST_F(EmulatedGpuTest, SelfTestAndWarmUpPrecedeThePoolAndThePorts) {
  for (const auto& [flags, warm_up_end] :
       {std::pair{"", "skinny\\), captured 10 graphs"},
        {"--tensor-parallel-size 2", "captured 10 graphs"},
        {"--no-cuda-graphs", "skinny\\)"},
        {"--deterministic", "0 skinny\\), captured 10 graphs"}}) {
    Process server(MakeServeArguments(kSmallServerFlags + flags));
    EXPECT_THAT(ReadStartupLog(server),
                testing::ContainsRegex(std::string("self-test passed.*Warm-up took.*") +
                                       warm_up_end + "\n.*KV pool.*Listening on"));
  }
}

TEST_F(EmulatedGpuTest, CountersStartAtZeroAfterTheWarmUp) {
  const TestServer server({.model = GetTinyModelDirectory(),
                           .device = DeviceType::kCuda,
                           .max_num_tokens = 16,
                           .num_kv_cache_blocks = 9});
  const Process::Result stats_result =
      Process("stats --once --json --address " + server.addresses().control).Wait();
  const Json totals = ParseJson(stats_result.output).value().at("totals");
  ASSERT_FALSE(totals.empty());
  for (const auto& [name, value] : totals.items()) EXPECT_EQ(value, "0") << name;
}

TEST_F(EmulatedGpuTest, SelfTestMismatchExitsBeforeThePortsOpen) {
  for (const auto& [component, flags, operation] :
       {std::tuple{"gemm", "", "GPU 0: QKV GEMM"},
        {"collective", "--tensor-parallel-size 2", "GPU 0: embedding and all-reduce"}}) {
    const ScopedEnv corruption("CARAVAN_EMULATED_CORRUPT", component);
    const Process::Result result = Process(MakeServeArguments(kSmallServerFlags + flags)).Wait();
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_THAT(result.output,
                AllOf(HasSubstr(std::string("the GPU self-test failed: ") + operation),
                      HasSubstr("on the GPU but"), testing::Not(HasSubstr("Listening"))));
  }
}

TEST_F(EmulatedGpuTest, StatsReportGpuAndPinnedMemory) {
  const TestServer server({.model = GetTinyModelDirectory(),
                           .device = DeviceType::kCuda,
                           .max_num_tokens = 16,
                           .kv_cache_bytes = 32 << 20});
  const Process::Result stats_result =
      Process("stats --once --json --address " + server.addresses().control).Wait();
  const Json memory = ParseJson(stats_result.output).value()["memory"];
  EXPECT_GT(std::stoll(memory["gpu_bytes"].get<std::string>()), 32 << 20);
  EXPECT_GT(std::stoll(memory["pinned_bytes"].get<std::string>()), 0);
}

TEST_F(EmulatedGpuTest, LogsWhyTheGpuIsUnusable) {
  for (const auto& [variable, value, level, reason] :
       {std::tuple{"CARAVAN_EMULATED_MAJOR", "0", " info ", "no CUDA-capable device"},
        {"CARAVAN_EMULATED_MAJOR", "7", " warning ", "compute capability 7.0, but bf16 needs 8.0"},
        {"CARAVAN_CUDA_MODULE", "/missing.so", " warning ",
         "cannot load the CUDA module: /missing.so"}}) {
    const ScopedEnv environment(variable, value);
    Process auto_server(MakeServeArguments("--kv-cache-blocks 9"));
    EXPECT_THAT(ReadStartupLog(auto_server), AllOf(HasSubstr(std::string(level) + "Using the CPU"),
                                                   HasSubstr(reason), HasSubstr("Listening")));
    const Process::Result cuda_result = Process(MakeServeArguments("--device cuda")).Wait();
    EXPECT_EQ(cuda_result.exit_code, 1);
    EXPECT_THAT(cuda_result.output, AllOf(HasSubstr("--device cuda: "), HasSubstr(reason)));
  }
}

TEST_F(EmulatedGpuTest, InsufficientMemoryErrorReportsTheSizes) {
  const ScopedEnv memory("CARAVAN_EMULATED_MIB", "600");
  const TempDirectory large_model_directory;
  std::filesystem::copy(GetTinyModelDirectory(), large_model_directory.path());
  ASSERT_OK(
      WriteFile(large_model_directory.path() / "config.json", GetShapeConfigJson("8B").value()));
  for (const auto& [arguments, message] :
       {std::pair{MakeServeArguments("", large_model_directory.path()),
                  "weights take 15316 MiB, but only 56 MiB are available"},
        {MakeServeArguments("--max-num-tokens 65536 --max-batch-size 16384 --kv-cache-size 1GiB"),
         "the KV pool would take 1024 MiB, but only"}}) {
    const Process::Result result = Process(arguments).Wait();
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_THAT(result.output, HasSubstr(message));
  }
}

TEST_F(EmulatedGpuTest, DeviceOrNcclErrorFailsTheOpenRequestAndTheProcess) {
  for (const auto& [variable, num_shards, message] :
       {std::tuple{"CARAVAN_EMULATED_FAULT_FILE", "1", "CUDA: running a step: an injected fault"},
        {"CARAVAN_EMULATED_FAULT_FILE", "2", "CUDA: running a step: an injected fault"},
        {"CARAVAN_EMULATED_NCCL_ERROR_FILE", "2",
         "NCCL: asynchronous error: unhandled system error: an injected link failure"}}) {
    std::filesystem::remove(trigger_path_);
    const ScopedEnv fault(variable, trigger_path_);
    Process server(MakeServeArguments(kSmallServerFlags +
                                      "--deterministic --tensor-parallel-size " + num_shards));
    const std::string address = WaitForClientAddress(server);
    ASSERT_OK(WriteFile(trigger_path_, ""));
    const Process::Result client_result =
        Process("generate --ignore-eos a 2>&1 --address " + address).Wait();
    EXPECT_EQ(client_result.exit_code, 1);
    EXPECT_THAT(client_result.output, HasSubstr(std::string("the device failed: ") + message));
    const Process::Result server_result = server.Wait();
    EXPECT_EQ(server_result.exit_code, 1);
    EXPECT_THAT(server_result.output, HasSubstr(message));
  }
}

TEST_F(EmulatedGpuTest, RejectsMoreShardsThanGpus) {
  const ScopedEnv gpu_count("CARAVAN_EMULATED_GPUS", "3");
  const Process::Result result = Process(MakeServeArguments("--tensor-parallel-size 4")).Wait();
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.output, AllOf(HasSubstr("valid sizes are 1, 2:"), HasSubstr("has 3 GPUs")));
  EXPECT_THAT(Process(MakeServeArguments("--tensor-parallel-size 4 --deterministic")).Wait().output,
              HasSubstr("--deterministic needs a --tensor-parallel-size of 1 or 2"));
}

TEST_F(EmulatedGpuTest, DeviceFaultFailsTheHealthCheck) {
  const ScopedEnv fault("CARAVAN_EMULATED_FAULT_FILE", trigger_path_);
  TestServer server({.model = GetTinyModelDirectory(),
                     .device = DeviceType::kCuda,
                     .max_num_tokens = 16,
                     .num_kv_cache_blocks = 9});
  ASSERT_OK(WriteFile(trigger_path_, ""));
  EXPECT_ERROR(server.Generate(ParseTextRequest("prompt: 'a' ignore_eos: true")), kUnavailable,
               "an injected fault");
  grpc::ClientContext context;
  grpc::health::v1::HealthCheckResponse health;
  ASSERT_TRUE(
      grpc::health::v1::Health::NewStub(server.channel())->Check(&context, {}, &health).ok());
  EXPECT_EQ(health.status(), grpc::health::v1::HealthCheckResponse::NOT_SERVING);
}

}  // namespace
}  // namespace caravan
