// tokenizer_bench MODEL_DIRECTORY TEXT_FILE [Google Benchmark's flags]

#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/status.h"
#include "benchmark/benchmark.h"
#include "model/tokenizer/stream_decoder.h"
#include "model/tokenizer/tokenizer.h"

namespace caravan {
namespace {

std::string MakeMegabyteWord(absl::string_view character) {
  std::string word;
  while (word.size() < 1'000'000) absl::StrAppend(&word, character);
  return word;
}

void BenchmarkLoad(benchmark::State& state, const char* model_directory) {
  while (state.KeepRunning()) benchmark::DoNotOptimize(Tokenizer::Load(model_directory));
}

void BenchmarkEncode(benchmark::State& state, const Tokenizer* tokenizer, const std::string& text) {
  while (state.KeepRunning()) benchmark::DoNotOptimize(tokenizer->Encode(text, true));
  state.SetBytesProcessed(state.iterations() * text.size());
}

void BenchmarkStreamDecode(benchmark::State& state, const Tokenizer* tokenizer,
                           const std::vector<TokenId>& tokens) {
  while (state.KeepRunning()) {
    StreamDecoder decoder(*tokenizer, {});
    std::string text;
    for (const TokenId token : tokens) decoder.Append(token, text);
    benchmark::DoNotOptimize(text);
  }
  state.SetItemsProcessed(state.iterations() * tokens.size());
}

absl::Status RunBenchmarks(const char* model_directory, const char* text_path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Load(model_directory));
  ASSIGN_OR_RETURN(const std::string text, ReadFile(text_path));
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens, tokenizer->Encode(text, true));
  benchmark::SetDefaultTimeUnit(benchmark::kMillisecond);
  benchmark::RegisterBenchmark("Load", BenchmarkLoad, model_directory);
  benchmark::RegisterBenchmark("Encode/text", BenchmarkEncode, tokenizer.get(), text);
  benchmark::RegisterBenchmark("Encode/letters", BenchmarkEncode, tokenizer.get(),
                               MakeMegabyteWord("a"));
  benchmark::RegisterBenchmark("Encode/spaces", BenchmarkEncode, tokenizer.get(),
                               MakeMegabyteWord(" "));
  benchmark::RegisterBenchmark("Encode/digits", BenchmarkEncode, tokenizer.get(),
                               MakeMegabyteWord("1"));
  benchmark::RegisterBenchmark("Encode/han", BenchmarkEncode, tokenizer.get(),
                               MakeMegabyteWord("的"));
  benchmark::RegisterBenchmark("Stream", BenchmarkStreamDecode, tokenizer.get(), tokens);
  benchmark::RunSpecifiedBenchmarks();
  return absl::OkStatus();
}

}  // namespace
}  // namespace caravan

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  const absl::Status status =
      argc == 3 ? caravan::RunBenchmarks(argv[1], argv[2])
                : absl::InvalidArgumentError("usage: tokenizer_bench MODEL_DIRECTORY TEXT_FILE");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
