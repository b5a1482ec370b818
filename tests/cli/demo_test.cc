#include <string>

#include "cli/client/demo_client.h"
#include "tests/cli/command_runner.h"
#include "tests/cli/mock_grpc_server.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::HasSubstr;

TEST(DemoTest, PrintsEachOutputAndTheCachedTokenCount) {
  const MockGrpcServer server;
  const CommandResult result =
      RunAndCaptureOutput([&] { return RunDemoRequests(server.address()); });
  ASSERT_OK(result.status);
  ASSERT_THAT(server.GetRequests(), testing::SizeIs(6));
  for (const v1::GenerateRequest& request : server.GetRequests()) {
    ASSERT_EQ(request.messages_size(), 2);
    EXPECT_EQ(request.messages(0).role(), "system");
    EXPECT_THAT(result.stdout_text, HasSubstr("A: " + request.messages(1).content()));
  }
  EXPECT_THAT(result.stdout_text, HasSubstr("Reused 480 of 600 prompt tokens"));
}

TEST(DemoTest, SuggestsServeIfServerIsUnavailable) {
  const TempDirectory directory;
  const std::string address = "unix:" + (directory.path() / "missing").string();
  EXPECT_ERROR(RunDemoRequests(address), kUnavailable, "caravan serve");
}

}  // namespace
}  // namespace caravan
