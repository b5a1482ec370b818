#include "model/checkpoint/layer_attention.h"

#include <limits>
#include <optional>

#include "base/json.h"
#include "base/status.h"
#include "model/checkpoint/rope.h"

namespace caravan {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

absl::Status ReadRopeLayers(const JsonNode& config, std::vector<LayerAttention>& layers) {
  const JsonNode node = config["no_rope_layers"];
  if (node.is_null()) {
    ASSIGN_OR_RETURN(const int interval, config["no_rope_layer_interval"].GetInt(1, kMaxInt, 4));
    for (int i = 0; i < layers.size(); ++i) layers[i].has_rope = (i + 1) % interval != 0;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::vector<JsonNode> entries, node.GetArrayElements());
  if (entries.size() < layers.size()) {
    return node.MakeError("there are %d entries, but num_hidden_layers is %d", entries.size(),
                          layers.size());
  }
  // Despite the key's name, 1 means that the layer has RoPE.
  for (size_t i = 0; i < layers.size(); ++i) {
    ASSIGN_OR_RETURN(layers[i].has_rope, entries[i].GetInt(0, 1));
  }
  return absl::OkStatus();
}

// An explicit null disables the window, whereas an absent key selects the architecture's default.
absl::StatusOr<std::optional<int>> ReadWindowSize(const JsonNode& config,
                                                  const Architecture& architecture) {
  if (architecture.window_rule == WindowRule::kNone) return std::nullopt;
  if (architecture.window_rule == WindowRule::kFromMaxWindowLayers) {
    ASSIGN_OR_RETURN(const bool uses_window, config["use_sliding_window"].GetBool(false));
    if (!uses_window) return std::nullopt;
  }
  const JsonNode node = config["sliding_window"];
  if (!node.is_null()) return node.GetInt(1, kMaxPositions);
  if (config.json().contains("sliding_window") || architecture.default_sliding_window == 0) {
    return std::nullopt;
  }
  return architecture.default_sliding_window;
}

absl::StatusOr<bool> HasWindowByDefault(const JsonNode& config, WindowRule rule, int layer_index,
                                        bool has_rope) {
  if (rule == WindowRule::kFromMaxWindowLayers) {
    ASSIGN_OR_RETURN(const int first_layer, config["max_window_layers"].GetInt(0, kMaxInt, 28));
    return layer_index >= first_layer;
  }
  if (rule == WindowRule::kLayersWithoutRope) {
    ASSIGN_OR_RETURN(const bool uses_window, config["use_sliding_window"].GetBool(false));
    return uses_window && !has_rope;
  }
  return true;
}

absl::StatusOr<bool> HasWindowByType(const JsonNode& layer_type, const Architecture& architecture,
                                     bool has_window_size) {
  const bool is_sliding = layer_type.json() == "sliding_attention";
  if (!is_sliding && layer_type.json() != "full_attention") {
    return layer_type.MakeExpectedError(R"("full_attention" or "sliding_attention")");
  }
  if (is_sliding && !has_window_size) {
    return layer_type.MakeError(
        "\"sliding_attention\" needs a sliding_window, which this %s config does not enable",
        architecture.model_type);
  }
  if (!is_sliding && has_window_size && architecture.window_rule == WindowRule::kAllLayers) {
    return layer_type.MakeError("model_type %s applies sliding_window to every layer",
                                architecture.model_type);
  }
  return is_sliding;
}

}  // namespace

absl::StatusOr<std::vector<LayerAttention>> ReadLayerAttention(const JsonNode& config,
                                                               const Architecture& architecture,
                                                               int num_layers) {
  std::vector<LayerAttention> layers(num_layers);
  if (architecture.reads_no_rope_layers) RETURN_IF_ERROR(ReadRopeLayers(config, layers));
  ASSIGN_OR_RETURN(const std::optional<int> window_size, ReadWindowSize(config, architecture));

  std::vector<JsonNode> layer_types;
  if (const JsonNode node = config["layer_types"]; !node.is_null()) {
    ASSIGN_OR_RETURN(layer_types, node.GetArrayElements());
    if (layer_types.size() != layers.size()) {
      return InvalidArgument("layer_types has %d entries, but num_hidden_layers is %d",
                             layer_types.size(), num_layers);
    }
  }
  for (int i = 0; i < num_layers; ++i) {
    ASSIGN_OR_RETURN(
        const bool has_window,
        layer_types.empty()
            ? HasWindowByDefault(config, architecture.window_rule, i, layers[i].has_rope)
            : HasWindowByType(layer_types[i], architecture, window_size.has_value()));
    if (has_window && window_size) layers[i].window_size = *window_size;
  }
  return layers;
}

}  // namespace caravan
