#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"
#include "nlohmann/json_fwd.hpp"

namespace caravan {

class Tokenizer;

// The arguments of transformers' apply_chat_template. Every string in them is untrusted.
struct ChatTemplateInput {
  const nlohmann::ordered_json* messages = nullptr;  // A non-empty array of objects.
  const nlohmann::ordered_json* tools = nullptr;     // An array. Null or empty means no tools.
  const nlohmann::ordered_json* chat_template_kwargs = nullptr;  // An object, or null.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // Requires `add_generation_prompt` to be false.

  // If set, is called with the new total before rendering allocates more memory. An error ends
  // rendering, and is returned unchanged. Only the result stays allocated afterwards.
  std::function<absl::Status(int64_t total_bytes)> reserve_memory;
};

struct ChatPrompt {
  std::vector<TokenId> token_ids;  // Includes the BOS token if the template writes one.
  std::string text;
  bool ends_in_reasoning = false;  // The final turn has a reasoning block that is still open.
};

// A model's chat template, compiled once. Immutable, and therefore thread-safe.
class ChatTemplate {
 public:
  // Compiles the file at `override_path`, or the templates among the files of `tokenizer` if
  // `override_path` is empty. `tokenizer` must outlive the result. Fails only if the file at
  // `override_path` cannot be read as text; GetStatus reports every other problem.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(
      const Tokenizer& tokenizer, const std::filesystem::path& override_path = {});

  // Like Load, for a template in memory. Error messages start with `name`.
  static std::unique_ptr<ChatTemplate> Create(const Tokenizer& tokenizer, absl::string_view name,
                                              absl::string_view source);

  ~ChatTemplate();

  // In the next three functions, `has_tools` selects a model's "tool_use" template, if it has one.

  // FAILED_PRECONDITION if the model has no chat template, or if the template has a syntax error or
  // an unsupported construct. RenderPrompt then returns the same status.
  absl::Status GetStatus(bool has_tools = false) const;

  // Empty if the model has no chat template.
  absl::string_view GetSource(bool has_tools = false) const;

  // True if the template reads the variable `name`, such as "tools" or "enable_thinking".
  bool UsesVariable(absl::string_view name, bool has_tools = false) const;

  // A special token or turn marker is encoded as ordinary text if any of its bytes comes from
  // `input`. Returns INVALID_ARGUMENT if the template rejects `input` or exceeds a limit.
  absl::StatusOr<ChatPrompt> RenderPrompt(const ChatTemplateInput& input) const;

 private:
  struct State;

  explicit ChatTemplate(std::unique_ptr<const State> state);

  std::unique_ptr<const State> state_;
};

}  // namespace caravan
