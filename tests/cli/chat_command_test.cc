// Runs `caravan chat` on piped input against a mock server. tests/system covers a terminal.

#include <string>
#include <vector>

#include "tests/cli/command_runner.h"
#include "tests/cli/mock_grpc_server.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

CommandResult RunChat(const MockGrpcServer& server, const std::string& input,
                      const ArgumentList& arguments = {}) {
  ReplaceStandardInput(input);
  return RunClientCommand(DefineChatCommand, server.address(), arguments);
}

// Returns each request as "role:content|role:content|...".
std::vector<std::string> FormatConversations(const MockGrpcServer& server) {
  std::vector<std::string> conversations;
  for (const v1::GenerateRequest& request : server.GetRequests()) {
    std::string& conversation = conversations.emplace_back();
    for (const v1::ChatMessage& message : request.messages()) {
      absl::StrAppend(&conversation, message.role(), ":", message.content(), "|");
    }
  }
  return conversations;
}

MockGrpcServer::StreamHandler MakeOkReplyHandler() {
  return MockGrpcServer::MakeFixedHandler(
      {"outputs { text: 'o' }", "outputs { text: 'k' finish_reason: FINISH_REASON_STOP }"});
}

TEST(ChatCommandTest, SendsEachLineWithTheSystemPromptAndTheHistory) {
  const MockGrpcServer server(MakeOkReplyHandler());
  const CommandResult result =
      RunChat(server, "\uFEFFa\r\n\r\n/b", {"--system", "s", "--temperature", "0.5"});
  ASSERT_OK(result.status);
  EXPECT_EQ(result.stdout_text, "ok\nok\n");
  EXPECT_EQ(result.stderr_text, "");
  EXPECT_THAT(FormatConversations(server),
              ElementsAre("system:s|user:a|", "system:s|user:a|assistant:ok|user:/b|"));
  EXPECT_EQ(server.GetRequests().at(1).sampling().temperature(), 0.5);
  EXPECT_FALSE(server.GetRequests().at(1).has_max_tokens());
}

TEST(ChatCommandTest, CommandsEditTheConversationButKeepTheSystemPrompt) {
  const MockGrpcServer server(MakeOkReplyHandler());
  ASSERT_OK(
      RunChat(server, "/undo\na\nb\n/undo\nc\n/clear\nd\n/exit\ne\n", {"--system", "s"}).status);
  EXPECT_THAT(FormatConversations(server),
              ElementsAre("system:s|user:a|", "system:s|user:a|assistant:ok|user:b|",
                          "system:s|user:a|assistant:ok|user:c|", "system:s|user:d|"));
}

TEST(ChatCommandTest, SendsABlockAsOneMessage) {
  const MockGrpcServer server(MakeOkReplyHandler());
  ASSERT_OK(RunChat(server, "\"\"\"\n a\n\n/exit\n\"\"\"\n/clear\n\"\"\"\nb").status);
  EXPECT_THAT(FormatConversations(server), ElementsAre("user: a\n\n/exit|", "user:b|"));
}

TEST(ChatCommandTest, PrintsReasoningToStderrAndEscapesControlCharacters) {
  const MockGrpcServer server(MockGrpcServer::MakeFixedHandler(
      {R"(outputs { reasoning: "r\033" })",
       R"(outputs { reasoning: "[2J" text: "a\033]0;b\007\r\302\233\té\n"
                    finish_reason: FINISH_REASON_STOP })"}));
  const CommandResult result = RunChat(server, "a\nb\n");
  EXPECT_THAT(result.stdout_text, testing::StartsWith("a\\x1b]0;b\\x07\\r\\xc2\\x9b\té\na"));
  EXPECT_THAT(result.stderr_text, HasSubstr("[Reasoning]\nr\\x1b[2J\n[End of reasoning]\n"));
  const v1::ChatMessage reply = server.GetRequests().at(1).messages(1);
  EXPECT_EQ(reply.reasoning(), "r\033[2J");
  EXPECT_EQ(reply.content(), "a\033]0;b\007\r\302\233\té\n");
}

TEST(ChatCommandTest, DistinguishesMaxTokensFromAFullContext) {
  const auto get_notice = [](int num_prompt_tokens) {
    const MockGrpcServer server(MockGrpcServer::MakeFixedHandler({absl::StrCat(
        "outputs { finish_reason: FINISH_REASON_LENGTH } usage { output_tokens: 4 prompt_tokens: ",
        num_prompt_tokens, " }")}));
    return RunChat(server, "a\n").stderr_text;
  };
  EXPECT_THAT(get_notice(MockGrpcServer::kMaxSeqLen - 5), HasSubstr("--max-tokens 4"));
  EXPECT_THAT(get_notice(MockGrpcServer::kMaxSeqLen - 4), HasSubstr("the context is full at 100"));
}

TEST(ChatCommandTest, PipedInputEndsAtTheFirstError) {
  const MockGrpcServer server(
      MockGrpcServer::MakeFixedHandler({}, {grpc::StatusCode::INTERNAL, "injected error"}));
  EXPECT_EQ(RunChat(server, "a\nb\n").status, absl::InternalError("injected error"));
  EXPECT_ERROR(RunChat(server, "caf\xE9\n").status, kInvalidArgument, "the message is not UTF-8");
  EXPECT_THAT(FormatConversations(server), ElementsAre("user:a|"));
}

}  // namespace
}  // namespace caravan
