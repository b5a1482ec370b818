#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/json.h"
#include "tests/support/labels.h"
#include "tests/system/process.h"

namespace caravan {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(CommandTest, ServeHandlesGenerateAndBenchAndExitsWithZero) {
  Process server(MakeServeArguments(
      "--scheduler-policy guaranteed_no_evict --kv-cache-size 16MiB --device CPU"));
  const std::string address_flag = " --address " + WaitForClientAddress(server);

  const Process::Result generate_result =
      Process("generate --max-tokens 4 --logit-bias 120=100 hello" + address_flag).Wait();
  EXPECT_EQ(generate_result.exit_code, 0);
  EXPECT_EQ(generate_result.output, "xxxx\n");

  const Process::Result bench_result =
      Process("bench --workload shared --json" + address_flag).Wait();
  EXPECT_EQ(bench_result.exit_code, 0);
  EXPECT_OK(ParseJson(bench_result.output));
  EXPECT_EQ(server.Stop().exit_code, 0);
}

TEST(CommandTest, InvalidFlagErrorNamesTheFlag) {
  for (const auto& [flags, message] : std::vector<std::pair<std::string, std::string>>{
           {"--tokens-per-block 24", "--tokens-per-block is 24, but must be a multiple of 16"},
           {"--max-seq-len 9999", "--max-seq-len is 9999, but the model's context is 2048"},
           {"--kv-cache-size 900TiB", "the KV pool would take 943718400 MiB, but only"},
           {"--kv-cache-size 1KiB", "the KV pool would have 1024 bytes, but one block takes"},
           {"--kv-cache-size 1GiB --kv-cache-blocks 9", "excludes"},
           {"--scheduler-policy fifo", "MAX_UTILIZATION"},
           {"--threads 0", "--threads"}}) {
    const Process::Result result = Process(MakeServeArguments(flags)).Wait();
    EXPECT_GT(result.exit_code, 0) << flags;
    EXPECT_THAT(result.output, HasSubstr(message));
  }
}

TEST(CommandTest, TruncatedCheckpointErrorNamesTheFile) {
  const TempDirectory directory;
  ASSERT_EQ(
      Process("random-model --shape tiny '" + directory.path().string() + "'").Wait().exit_code, 0);
  std::filesystem::resize_file(directory.path() / "model.safetensors", 100'000);
  const Process::Result result = Process(MakeServeArguments("", directory.path())).Wait();
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.output, AllOf(HasSubstr("model.safetensors"), HasSubstr("truncated")));
}

TEST(CommandTest, DemoPrintsTheExpectedTextWithTheDefaultModel) {
  DEFAULT_MODEL_OR_SKIP(directory);
  const Process::Result result = Process("demo --model '" + directory.string() + "'").Wait();
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_THAT(result.output, AllOf(HasSubstr("Paris"), HasSubstr("Shakespeare"),
                                   HasSubstr("Reused "), HasSubstr("tokens/s")));
  EXPECT_THAT(result.output, AllOf(HasSubstr("0 active"), HasSubstr("Bottleneck: "),
                                   HasSubstr("stored "), testing::EndsWith("cleared\n")));
}

TEST(CommandTest, DemoRunsWithoutAChatTemplateOrASystemRole) {
  const TempDirectory directory;
  const std::filesystem::path template_path = directory.path() / "user_only.jinja";
  std::ofstream(template_path)
      << "{% for message in messages %}{% if message.role == 'system' %}"
         "{{ raise_exception('no system role') }}{% endif %}{{ message.content }}{% endfor %}";
  const std::string command = "demo --model '" + GetTinyModelDirectory().string() + "'";
  for (const std::string& arguments :
       {command, command + " --chat-template '" + template_path.string() + "'"}) {
    const Process::Result result = Process(arguments).Wait();
    EXPECT_EQ(result.exit_code, 0) << result.output;
    EXPECT_THAT(result.output, HasSubstr("Reused "));
  }
}

LABELED_TEST(CommandTest, ServesOnTheCpuWithoutTheCudaModule, kNeedsBuildDirectoryLabel) {
  const TempDirectory directory;
  const std::filesystem::path copied_binary = directory.path() / "caravan";
  std::filesystem::copy_file(GetCaravanBinary(), copied_binary);
  // The module is searched for only if a driver loads, so libc is linked under the driver's name.
  Dl_info libc;
  ASSERT_NE(dladdr(stdout, &libc), 0);
  std::filesystem::create_symlink(libc.dli_fname, directory.path() / "libcuda.so.1");
  const ScopedEnv library_path("LD_LIBRARY_PATH", directory.path());
  Process server(MakeServeArguments("--kv-cache-blocks 9"), copied_binary);
  EXPECT_THAT(server.ReadLine(), HasSubstr("Using the CPU, because no GPU is usable: there is no "
                                           "libcaravan_cuda.so"));
  EXPECT_EQ(Process("generate --max-tokens 2 --logit-bias 120=100 a --address " +
                    WaitForClientAddress(server))
                .Wait()
                .output,
            "xx\n");
  EXPECT_THAT(Process(absl::StrFormat("/proc/%d/maps", server.pid()), "cat").Wait().output,
              AllOf(HasSubstr("libgrpc"), testing::Not(testing::ContainsRegex("libcu(da|blas)"))));
  EXPECT_THAT(Process(MakeServeArguments("--device cuda"), copied_binary).Wait().output,
              HasSubstr("caravan: --device cuda: there is no libcaravan_cuda.so"));
}

}  // namespace
}  // namespace caravan
