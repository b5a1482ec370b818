// Renders conversations for oracle.py. The argument is a model directory. Each line of the standard
// input is a case, whose optional "source" replaces the model's template. Each line of the standard
// output has "text" and "token_ids", or "error" and "is_compile_error".

#include <iostream>
#include <memory>
#include <string>

#include "model/tokenizer/tokenizer.h"
#include "tests/server/chat_template/oracle_case.h"

namespace caravan {
namespace {

OrderedJson RenderCase(const ChatTemplate& chat_template, const OrderedJson& oracle_case) {
  const auto prompt = chat_template.RenderPrompt(MakeTemplateInput(oracle_case));
  if (prompt.ok()) return {{"text", prompt->text}, {"token_ids", prompt->token_ids}};
  return {{"error", std::string(prompt.status().message())},
          {"is_compile_error", absl::IsFailedPrecondition(prompt.status())}};
}

void RenderCases(const char* model_directory) {
  const std::unique_ptr<Tokenizer> tokenizer = Tokenizer::Load(model_directory).value();
  std::unique_ptr<ChatTemplate> chat_template = ChatTemplate::Load(*tokenizer).value();
  for (std::string line; std::getline(std::cin, line);) {
    const OrderedJson oracle_case = ParseOrderedJson(line).value();
    if (oracle_case.contains("source")) {
      chat_template =
          ChatTemplate::Create(*tokenizer, "source", oracle_case["source"].get<std::string>());
    }
    std::cout << RenderCase(*chat_template, oracle_case) << '\n';
  }
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: chat_template_driver MODEL_DIRECTORY < CASES\n";
    return 2;
  }
  caravan::RenderCases(argv[1]);
}
