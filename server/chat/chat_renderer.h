#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "model/tokenizer/tokenizer.h"
#include "server/chat/chat_request.h"
#include "server/chat/chat_template.h"
#include "server/chat/parsers/chat_output_parser.h"
#include "server/chat/template_traits.h"
#include "server/limits.h"

namespace caravan {

struct RenderedChat {
  std::vector<TokenId> token_ids;
  ChatOutputOptions output_options;  // Without call_id_seed.
};

// Converts a conversation to a prompt, and selects the parsers for its output. Immutable, and
// therefore thread-safe.
class ChatRenderer {
 public:
  // `chat_template` must use `tokenizer`, which must outlive the renderer.
  ChatRenderer(std::unique_ptr<const ChatTemplate> chat_template, const Tokenizer& tokenizer);

  // Returns the template's FAILED_PRECONDITION, an error of `reserve_memory`, or INVALID_ARGUMENT.
  absl::StatusOr<RenderedChat> RenderChat(const ChatRequest& request,
                                          const MemoryReserver& reserve_memory) const;

  const ChatTemplate& chat_template() const { return *chat_template_; }

 private:
  void AddMarkerTokens(ChatOutputOptions& options) const;

  const std::unique_ptr<const ChatTemplate> chat_template_;
  const Tokenizer& tokenizer_;
  const TemplateTraits traits_without_tools_;
  const TemplateTraits traits_with_tools_;
};

// Returns the id of the special token whose text is `text`, if there is one.
std::optional<TokenId> FindSpecialToken(const Tokenizer& tokenizer, absl::string_view text);

}  // namespace caravan
