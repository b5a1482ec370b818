#pragma once

#include "absl/status/statusor.h"
#include "base/json_node.h"

namespace caravan {

// Selects the layers that have a sliding window if config.json has no layer_types.
enum class WindowRule {
  kNone,                 // sliding_window is not a key of the architecture.
  kAllLayers,            // Every layer, and layer_types cannot select a subset.
  kAllLayersByDefault,   // Every layer.
  kFromMaxWindowLayers,  // With use_sliding_window, the layers from max_window_layers on.
  kLayersWithoutRope,    // With use_sliding_window, the layers that have no RoPE.
};

// An architecture's differences from Llama, as transformers 5 defines them.
struct Architecture {
  const char* model_type;
  const char* class_prefix;  // Of the names in `architectures`.

  bool has_qkv_bias = false;
  bool has_qk_norm = false;
  bool has_fused_projections = false;
  WindowRule window_rule = WindowRule::kNone;

  // The keys of config.json that the architecture reads.
  bool reads_attention_bias = false;
  bool reads_mlp_bias = false;
  bool reads_multipliers = false;     // Granite's *_multiplier and logits_scaling.
  bool reads_no_rope_layers = false;  // Also no_rope_layer_interval.
  // partial_rotary_factor, and the RoPE types "su" and "yarn" as names of LongRoPE.
  bool reads_phi3_rope = false;

  // The values of absent keys. For a size, 0 means that it is derived from the other sizes.
  int default_head_size = 0;
  int default_num_kv_heads = 0;
  int default_max_positions = 2048;
  int default_sliding_window = 0;  // 0 is no window.
  float default_rms_norm_epsilon = 1e-6F;
  float default_rope_theta = 10000;
  bool ties_embeddings_by_default = false;
};

// Returns the architecture that `model_type` and `architectures` name in the root of a config.json.
absl::StatusOr<Architecture> ReadArchitecture(const JsonNode& config);

}  // namespace caravan
