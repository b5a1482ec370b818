#include "model/checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "base/json.h"
#include "base/spdlog.h"
#include "base/status.h"

namespace caravan {
namespace {

// The objects that contain the RoPE type and its parameters.
constexpr char kRopeParametersKey[] = "rope_parameters";  // transformers 5
constexpr char kRopeScalingKey[] = "rope_scaling";        // transformers 4

constexpr char kOriginalLengthKey[] = "original_max_position_embeddings";
constexpr int kPhi3OriginalLength = 4096;

// Reads a key that may be at the root of `config` or in either of its RoPE objects.
absl::StatusOr<std::optional<float>> ReadSharedKey(const JsonNode& config, const char* key) {
  std::optional<float> result;
  for (const JsonNode& parent : {config, config[kRopeParametersKey], config[kRopeScalingKey]}) {
    if (parent[key].is_null()) continue;
    ASSIGN_OR_RETURN(const float value, parent[key].GetPositiveFloat());
    if (result && *result != value) {
      return InvalidArgument("%s is given as both %.9g and %.9g", key, *result, value);
    }
    result = value;
  }
  return result;
}

absl::StatusOr<float> ReadTheta(const JsonNode& config, const Architecture& architecture) {
  ASSIGN_OR_RETURN(const std::optional<float> theta, ReadSharedKey(config, "rope_theta"));
  if (theta) return *theta;
  spdlog::warn("config.json has no rope_theta; using transformers' default of {}",
               architecture.default_rope_theta);
  return architecture.default_rope_theta;
}

absl::StatusOr<int> ReadPairCount(const JsonNode& config, const Architecture& architecture,
                                  int head_size) {
  ASSIGN_OR_RETURN(const std::optional<float> factor,
                   ReadSharedKey(config, "partial_rotary_factor"));
  if (factor.value_or(1) == 1) return head_size / 2;
  if (!architecture.reads_phi3_rope) {
    return InvalidArgument("partial_rotary_factor is %g, but must be 1 for model_type %s", *factor,
                           architecture.model_type);
  }
  // The addend compensates for rounding a factor such as 0.7 down to a float.
  const int rotary_size = static_cast<int>(head_size * std::min(*factor, 2.0F) + 1e-4);
  if (rotary_size < 2 || rotary_size > head_size || rotary_size % 2 != 0) {
    return InvalidArgument(
        "partial_rotary_factor %g must select an even number of a head's %d elements", *factor,
        head_size);
  }
  return rotary_size / 2;
}

// Applies one RoPE object of a config.json to the unscaled frequencies. The arithmetic on
// frequencies is in fp32 to match transformers: the position multiplies any rounding difference.
class RopeScaler {
 public:
  RopeScaler(const JsonNode& config, JsonNode parameters, const Architecture& architecture,
             float theta, ScaledRope unscaled)
      : config_(config),
        parameters_(std::move(parameters)),
        architecture_(architecture),
        theta_(theta),
        max_positions_(unscaled.context_length),
        result_(std::move(unscaled)) {}

  absl::StatusOr<ScaledRope> ApplyScaling() && {
    RETURN_IF_ERROR(parameters_.CheckIsObject());
    for (const char* layer_type : {"full_attention", "sliding_attention"}) {
      if (parameters_[layer_type].is_null()) continue;
      return parameters_.MakeError("separate parameters for %s are not supported", layer_type);
    }
    RETURN_IF_ERROR(
        ApplyRopeType(parameters_[parameters_["rope_type"].is_null() ? "type" : "rope_type"]));
    return std::move(result_);
  }

 private:
  absl::Status ApplyRopeType(const JsonNode& node) {
    if (node.is_null() && parameters_.json().contains("factor")) {
      return parameters_.MakeError("factor is %s, but there is no rope_type",
                                   parameters_["factor"].FormatValue());
    }
    ASSIGN_OR_RETURN(const absl::string_view type, node.GetString("default"));
    if (type == "default") return absl::OkStatus();
    if (type == "longrope" || (architecture_.reads_phi3_rope && (type == "su" || type == "yarn"))) {
      return ApplyLongRope();
    }
    if (type == "linear") return ApplyLinear();
    if (type == "dynamic") return ApplyDynamic();
    if (type == "llama3") return ApplyLlama3();
    if (type == "yarn") return ApplyYarn();
    return parameters_.MakeError(
        "RoPE type %s is not supported; it must be default, linear, dynamic, llama3, yarn or "
        "longrope",
        node.FormatValue());
  }

  absl::Status ApplyLinear() {
    ASSIGN_OR_RETURN(const float factor, parameters_["factor"].GetPositiveFloat());
    for (float& frequency : result_.rope.frequencies) frequency /= factor;
    ExtendContext(max_positions_, factor);
    return absl::OkStatus();
  }

  absl::Status ApplyDynamic() {
    RopeConfig& rope = result_.rope;
    ASSIGN_OR_RETURN(rope.dynamic_factor, parameters_["factor"].GetPositiveFloat());
    rope.original_length = max_positions_;
    rope.long_frequencies = rope.frequencies;
    ExtendContext(max_positions_, rope.dynamic_factor);
    return absl::OkStatus();
  }

  // A frequency with fewer than `low_freq_factor` periods in the original context is divided by
  // `factor`. A frequency with more than `high_freq_factor` periods is unchanged. Frequencies
  // between these bounds are interpolated.
  absl::Status ApplyLlama3() {
    ASSIGN_OR_RETURN(const float factor, parameters_["factor"].GetPositiveFloat());
    ASSIGN_OR_RETURN(const float low_freq_factor,
                     parameters_["low_freq_factor"].GetPositiveFloat());
    ASSIGN_OR_RETURN(const float high_freq_factor,
                     parameters_["high_freq_factor"].GetPositiveFloat());
    ASSIGN_OR_RETURN(const int original_length, ReadOriginalLength());
    if (high_freq_factor <= low_freq_factor) {
      return parameters_.MakeError("high_freq_factor %g must be greater than low_freq_factor %g",
                                   high_freq_factor, low_freq_factor);
    }
    for (float& frequency : result_.rope.frequencies) {
      const float wavelength = 2 * std::numbers::pi_v<float> / frequency;
      const float num_periods = static_cast<float>(original_length) / wavelength;
      const float smooth_factor = std::clamp(
          (num_periods - low_freq_factor) / (high_freq_factor - low_freq_factor), 0.0F, 1.0F);
      frequency = (1 - smooth_factor) * frequency / factor + smooth_factor * frequency;
    }
    return absl::OkStatus();
  }

  // Like ApplyLlama3, with `beta_slow` and `beta_fast` periods as the bounds. The interpolation is
  // linear in the pair's index.
  absl::Status ApplyYarn() {
    ASSIGN_OR_RETURN(const int original_length, ReadOriginalLength());
    ASSIGN_OR_RETURN(const float factor, ReadFactor(original_length));
    ASSIGN_OR_RETURN(const float beta_fast, ReadOptionalNumber("beta_fast", 32));
    ASSIGN_OR_RETURN(const float beta_slow, ReadOptionalNumber("beta_slow", 1));
    ASSIGN_OR_RETURN(const bool truncates_ramp, parameters_["truncate"].GetBool(true));
    if (theta_ <= 1) return InvalidArgument("rope_theta is %g, but must exceed 1 for YaRN", theta_);

    RopeConfig& rope = result_.rope;
    const auto find_pair_index = [&](double num_periods) {
      return rope.num_pairs() * std::log(original_length / (num_periods * 2 * std::numbers::pi)) /
             std::log(double{theta_});
    };
    const double ramp_start = std::max(
        0.0, truncates_ramp ? std::floor(find_pair_index(beta_fast)) : find_pair_index(beta_fast));
    const double ramp_end =
        std::min(2.0 * rope.num_pairs() - 1, truncates_ramp ? std::ceil(find_pair_index(beta_slow))
                                                            : find_pair_index(beta_slow));
    const double ramp_length = ramp_end == ramp_start ? 0.001 : ramp_end - ramp_start;
    for (int pair_index = 0; float& frequency : rope.frequencies) {
      const float ramp = std::clamp((pair_index++ - ramp_start) / ramp_length, 0.0, 1.0);
      frequency = frequency / factor * ramp + frequency * (1 - ramp);
    }

    ASSIGN_OR_RETURN(const float mscale, ReadOptionalNumber("mscale", 0));
    ASSIGN_OR_RETURN(const float mscale_all_dim, ReadOptionalNumber("mscale_all_dim", 0));
    const auto compute_magnitude = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max<double>(factor, 1));
    };
    ExtendContext(original_length, factor);
    return ReadAttentionFactor(mscale > 0 && mscale_all_dim > 0
                                   ? compute_magnitude(mscale) / compute_magnitude(mscale_all_dim)
                                   : compute_magnitude(1));
  }

  absl::Status ApplyLongRope() {
    RopeConfig& rope = result_.rope;
    ASSIGN_OR_RETURN(rope.original_length, ReadOriginalLength());
    ASSIGN_OR_RETURN(const float factor, ReadFactor(rope.original_length));
    rope.long_frequencies = rope.frequencies;
    RETURN_IF_ERROR(DivideByFactors(parameters_["short_factor"], rope.frequencies));
    RETURN_IF_ERROR(DivideByFactors(parameters_["long_factor"], rope.long_frequencies));
    ExtendContext(rope.original_length, factor);
    return ReadAttentionFactor(
        std::sqrt(1 + std::log(std::max<double>(factor, 1)) / std::log(rope.original_length)));
  }

  static absl::Status DivideByFactors(const JsonNode& node, std::vector<float>& frequencies) {
    ASSIGN_OR_RETURN(const std::vector<JsonNode> factors, node.GetArrayElements());
    if (factors.size() != frequencies.size()) {
      return node.MakeError("there are %d factors, but %d RoPE frequencies", factors.size(),
                            frequencies.size());
    }
    for (size_t i = 0; i < factors.size(); ++i) {
      ASSIGN_OR_RETURN(const float factor, factors[i].GetPositiveFloat());
      frequencies[i] /= factor;
    }
    return absl::OkStatus();
  }

  // As in transformers, the key at the root takes precedence, and Phi-3 has a default for it.
  absl::StatusOr<int> ReadOriginalLength() const {
    if (architecture_.reads_phi3_rope || !config_[kOriginalLengthKey].is_null()) {
      return config_[kOriginalLengthKey].GetIntegralNumber(2, kMaxPositions, kPhi3OriginalLength);
    }
    return parameters_[kOriginalLengthKey].GetIntegralNumber(2, kMaxPositions, max_positions_);
  }

  absl::StatusOr<float> ReadFactor(int original_length) const {
    return parameters_["factor"].GetPositiveFloat(static_cast<double>(max_positions_) /
                                                  original_length);
  }

  // transformers treats 0 like an absent key.
  absl::StatusOr<float> ReadOptionalNumber(const char* key, float default_value) const {
    if (parameters_[key].json() == 0) return default_value;
    return parameters_[key].GetPositiveFloat(default_value);
  }

  absl::Status ReadAttentionFactor(double default_factor) {
    ASSIGN_OR_RETURN(result_.rope.attention_factor,
                     parameters_["attention_factor"].GetPositiveFloat(default_factor));
    return absl::OkStatus();
  }

  void ExtendContext(int original_length, double factor) {
    result_.context_length =
        std::lround(std::clamp<double>(original_length * factor, max_positions_, kMaxPositions));
  }

  const JsonNode& config_;
  const JsonNode parameters_;
  const Architecture& architecture_;
  const float theta_;
  const int max_positions_;
  ScaledRope result_;
};

// A frequency above pi radians per position aliases to a lower one.
absl::Status CheckFrequencies(const RopeConfig& rope, float theta) {
  for (const std::vector<float>* frequencies : {&rope.frequencies, &rope.long_frequencies}) {
    for (const float frequency : *frequencies) {
      if (frequency <= std::numbers::pi_v<float>) continue;
      return InvalidArgument(
          "rope_theta %g or a RoPE factor is too small: a frequency is %g radians per position, "
          "which exceeds pi",
          theta, frequency);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ScaledRope> ReadRope(const JsonNode& config, const Architecture& architecture,
                                    int head_size) {
  ASSIGN_OR_RETURN(const float theta, ReadTheta(config, architecture));
  ASSIGN_OR_RETURN(const int num_pairs, ReadPairCount(config, architecture, head_size));
  ScaledRope unscaled;
  ASSIGN_OR_RETURN(unscaled.context_length,
                   config["max_position_embeddings"].GetInt(1, kMaxPositions,
                                                            architecture.default_max_positions));
  for (int pair_index = 0; pair_index < num_pairs; ++pair_index) {
    unscaled.rope.frequencies.push_back(
        1 / std::pow(theta, static_cast<float>(pair_index) / static_cast<float>(num_pairs)));
  }

  std::optional<ScaledRope> scaled;
  for (const char* key : {kRopeParametersKey, kRopeScalingKey}) {
    if (config[key].is_null()) continue;
    ASSIGN_OR_RETURN(const ScaledRope result,
                     RopeScaler(config, config[key], architecture, theta, unscaled).ApplyScaling());
    if (scaled && *scaled != result) {
      return InvalidArgument(
          "rope_parameters and rope_scaling specify different frequencies; move the keys of "
          "rope_scaling into rope_parameters");
    }
    scaled = result;
  }
  ScaledRope result = scaled.value_or(unscaled);
  RETURN_IF_ERROR(CheckFrequencies(result.rope, theta));
  return result;
}

}  // namespace caravan
