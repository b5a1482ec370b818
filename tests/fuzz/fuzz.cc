// libFuzzer's entry points. The first argument is --target=NAME; the last is the corpus directory.

#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <map>

#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/status.h"
#include "spdlog/spdlog.h"

namespace caravan {
namespace {

FuzzTarget selected_target;

void SelectTarget(absl::string_view flag, const std::filesystem::path& corpus_path) {
  const std::map<absl::string_view, FuzzTarget> targets = {
      {"safetensors", MakeSafetensorsTarget()},
      {"config", MakeConfigTarget()},
      {"adapter", MakeAdapterTarget()},
      {"quantization", MakeQuantizationTarget()},
      {"constraint", MakeConstraintTarget()},
      {"tokenizer", MakeTokenizerTarget()},
      {"text", MakeTextTarget()},
      {"batch", MakeBatchTarget()},
      {"chat_output", MakeChatOutputTarget()},
      {"chat_template", MakeChatTemplateTarget()},
      {"hub", MakeHubTarget()},
      {"http", MakeHttpTarget()},
      {"openai", MakeOpenAiTarget()},
      {"command_line", MakeCommandLineTarget()},
      {"api_keys", MakeApiKeysTarget()},
      {"kv_events", MakeKvEventsTarget()},
      {"block_file", MakeBlockFileTarget()},
      {"block_transfer", MakeBlockTransferTarget()},
      {"request", MakeRequestTarget()}};
  selected_target = targets.at(absl::StripPrefix(flag, "--target="));
  if (!std::filesystem::is_directory(corpus_path)) return;  // Replaying a single input.
  for (int index = 0; const std::string& seed : selected_target.make_seeds()) {
    CheckOrAbort(WriteFile(corpus_path / absl::StrCat("seed-", index++), seed).ok());
  }
}

}  // namespace

void CheckOrAbort(bool condition, std::source_location location) {
  if (condition) return;
  absl::FPrintF(stderr, "%s:%d: check failed\n", location.file_name(), location.line());
  std::abort();
}

std::filesystem::path WriteMemoryFile(absl::string_view contents) {
  static const std::string path = absl::StrCat("/proc/self/fd/", memfd_create("input", 0));
  CheckOrAbort(WriteFile(path, contents).ok());
  return path;
}

std::filesystem::path GetTestTokenizerPath(const std::string& name) {
  return absl::StrCat(CARAVAN_TOKENIZERS, "/", name);
}

}  // namespace caravan

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  spdlog::set_level(spdlog::level::off);
  caravan::SelectTarget((*argv)[1], (*argv)[*argc - 1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  caravan::selected_target.run_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
