#pragma once

#include <filesystem>
#include <source_location>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace caravan {

struct FuzzTarget {
  void (*run_input)(absl::string_view input);
  std::vector<std::string> (*make_seeds)();  // Valid inputs for the initial corpus.
};

FuzzTarget MakeSafetensorsTarget();
FuzzTarget MakeConfigTarget();
FuzzTarget MakeAdapterTarget();
FuzzTarget MakeQuantizationTarget();
FuzzTarget MakeConstraintTarget();
FuzzTarget MakeTokenizerTarget();
FuzzTarget MakeTextTarget();
FuzzTarget MakeHubTarget();
FuzzTarget MakeRequestTarget();
FuzzTarget MakeOpenAiTarget();
FuzzTarget MakeHttpTarget();
FuzzTarget MakeChatOutputTarget();
FuzzTarget MakeChatTemplateTarget();
FuzzTarget MakeCommandLineTarget();
FuzzTarget MakeApiKeysTarget();
FuzzTarget MakeBatchTarget();
FuzzTarget MakeKvEventsTarget();
FuzzTarget MakeBlockFileTarget();
FuzzTarget MakeBlockTransferTarget();

// Aborts if `condition` is false, so that libFuzzer saves the input.
void CheckOrAbort(bool condition, std::source_location location = std::source_location::current());

// Writes `contents` to a memfd and returns its path. The next call overwrites it.
std::filesystem::path WriteMemoryFile(absl::string_view contents);

// Returns the directory of a tokenizer fixture, such as "llama3".
std::filesystem::path GetTestTokenizerPath(const std::string& name);

}  // namespace caravan
