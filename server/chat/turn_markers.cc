#include "server/chat/turn_markers.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "nlohmann/json.hpp"
#include "server/chat/chat_template_rendering.h"

namespace caravan {
namespace {

// A letter of `roles` denotes a message: system, user, assistant, tool call or tool result.
struct MarkerProbe {
  absl::string_view roles;
  bool add_generation_prompt = false;
};

// The second conversation of each pair has more turns than the first.
constexpr std::pair<MarkerProbe, MarkerProbe> kMarkerProbePairs[] = {
    {{"u"}, {"su"}}, {{"u"}, {"uau"}}, {{"u"}, {"u", true}}, {{"uc"}, {"uct"}}};

constexpr char kMarkerProbeData[] = R"({
  "s": {"role": "system", "content": "a"},
  "u": {"role": "user", "content": "a"},
  "a": {"role": "assistant", "content": "a"},
  "c": {"role": "assistant", "content": "", "tool_calls": [
    {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}]},
  "t": {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": "a"},
  "tools": [{"type": "function", "function": {
    "name": "f", "description": "a", "parameters": {"type": "object", "properties": {}}}}]})";

// Returns nothing if the template rejects the conversation.
std::optional<std::vector<TokenId>> EncodeMarkerProbe(const jinja::Template& compiled_template,
                                                      const Tokenizer& tokenizer,
                                                      const MarkerProbe& probe) {
  const auto data = nlohmann::ordered_json::parse(kMarkerProbeData);
  nlohmann::ordered_json messages;
  for (const char role : probe.roles) messages.push_back(data.at(std::string(1, role)));
  const absl::StatusOr<jinja::RenderedText> prompt = RenderConversation(
      compiled_template, tokenizer.named_tokens(),
      {.messages = &messages,
       .tools = absl::StrContains(probe.roles, 'c') ? &data.at("tools") : nullptr,
       .add_generation_prompt = probe.add_generation_prompt});
  if (!prompt.ok()) return std::nullopt;
  const auto token_ids = tokenizer.Encode(prompt->text, /*add_special_tokens=*/false);
  return token_ids.ok() ? std::optional(*token_ids) : std::nullopt;
}

// Some tokenizers add words and runs of whitespace, which templates contain as ordinary text. A
// generation prompt may open the reasoning block.
bool CanBeTurnMarker(absl::string_view token) {
  return token.size() > 2 && std::ranges::any_of(token, absl::ascii_ispunct) &&
         !absl::StrContains(absl::AsciiStrToLower(token), "think");
}

}  // namespace

std::set<TokenId> DetectTurnMarkers(const jinja::Template& compiled_template,
                                    const Tokenizer& tokenizer) {
  std::map<TokenId, std::string> candidates = tokenizer.ListNonSpecialAddedTokens();
  std::erase_if(candidates, [](const auto& entry) { return !CanBeTurnMarker(entry.second); });
  std::set<TokenId> marker_ids;
  if (candidates.empty()) return marker_ids;
  for (const auto& [shorter_probe, longer_probe] : kMarkerProbePairs) {
    const auto longer_ids = EncodeMarkerProbe(compiled_template, tokenizer, longer_probe);
    const auto shorter_ids = EncodeMarkerProbe(compiled_template, tokenizer, shorter_probe);
    if (!longer_ids || !shorter_ids) continue;
    for (const auto& [id, text] : candidates) {
      if (std::ranges::count(*longer_ids, id) > std::ranges::count(*shorter_ids, id)) {
        marker_ids.insert(id);
      }
    }
  }
  return marker_ids;
}

}  // namespace caravan
