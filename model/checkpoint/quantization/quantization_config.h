#pragma once

#include <map>
#include <string>

#include "base/dtype.h"

namespace caravan {

// How a module's codes are stored, for K inputs and N outputs.
enum class WeightPacking {
  kAwq,            // qweight, int32 [K][N / 8], with the even outputs in a word's low 16 bits.
  kGptq,           // qweight, int32 [K * bits / 32][N].
  kPackQuantized,  // weight_packed, int32 [N][K * bits / 32].
  kUnpacked,       // weight, signed int8 or E4M3 [N][K].
};

struct QuantizationScheme {
  bool operator==(const QuantizationScheme&) const = default;

  WeightPacking packing = WeightPacking::kUnpacked;
  DType dtype = DType::kFp8;  // kInt4, kInt8 or kFp8.
  int group_size = 0;         // The inputs that share a scale; 0 for all.
  int block_rows = 1;         // The outputs that share a scale.
  bool is_symmetric = true;
  int zero_point_offset = 0;  // Added to a stored zero point, modulo the number of codes.
  // Whether that sum carries into the next zero point of its 32-bit word.
  bool carries_zero_point_offset = false;
  bool quantizes_activations = false;
};

struct QuantizationConfig {
  std::string method;  // Such as "awq". Empty if the config declares no quantization.
  // By module name, such as "model.layers.0.mlp.up_proj". A module that has a scheme may still be
  // stored unquantized: the checkpoint's tensors decide.
  std::map<std::string, QuantizationScheme> schemes;
};

}  // namespace caravan
