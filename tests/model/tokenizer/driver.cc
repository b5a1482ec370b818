// Runs the cases of oracle.py: reads JSON Lines inputs from stdin, and writes the tokenizer's
// properties and then the outputs to stdout.

#include <iostream>
#include <memory>
#include <string>

#include "spdlog/spdlog.h"
#include "tests/model/tokenizer/oracle_case.h"

namespace caravan {
namespace {

absl::Status RunCasesFromStdin(const char* model_directory) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Load(model_directory));
  std::cout << GetOracleProperties(*tokenizer).dump() << '\n';
  for (std::string line; std::getline(std::cin, line);) {
    ASSIGN_OR_RETURN(const Json input, ParseJson(line));
    ASSIGN_OR_RETURN(const Json output, RunOracleCase(*tokenizer, input));
    std::cout << output.dump() << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  spdlog::set_level(spdlog::level::off);  // The default logger writes to stdout.
  std::ios::sync_with_stdio(false);
  const absl::Status status =
      argc == 2
          ? caravan::RunCasesFromStdin(argv[1])
          : absl::InvalidArgumentError("usage: tokenizer_driver MODEL_DIRECTORY < INPUT_JSONL");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
