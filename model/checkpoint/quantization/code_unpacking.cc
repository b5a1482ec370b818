#include "model/checkpoint/quantization/code_unpacking.h"

#include <array>
#include <cstring>

#include "base/numbers.h"

#include "kernels/quantization/quantized_matrix.h"

namespace caravan {
namespace {

uint32_t LoadPackedWord(const std::byte* words, size_t index) {
  uint32_t word;
  std::memcpy(&word, words + index * sizeof(word), sizeof(word));
  return word;
}

// Writes the word's 32 / kBits codes as bytes, starting with its low bits.
template <int kBits>
void StoreWordCodes(uint32_t word, uint8_t* output) {
  uint64_t bytes = word;
  if constexpr (kBits == 4) {
    bytes = (bytes | bytes << 16) & 0x0000ffff0000ffff;
    bytes = (bytes | bytes << 8) & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes << 4) & 0x0f0f0f0f0f0f0f0f;
  }
  std::memcpy(output, &bytes, 32 / kBits);
}

// One step of transposing 8 x 8 nibbles: swaps the off-diagonal blocks of side kBlockSize.
template <int kBlockSize, uint32_t kLowBlockMask>
void SwapNibbleBlocks(std::array<uint32_t, 8>& words) {
#pragma GCC unroll 8
  for (int index = 0; index < 8; ++index) {
    if ((index & kBlockSize) != 0) continue;
    const uint32_t difference =
        (words[index] >> 4 * kBlockSize ^ words[index + kBlockSize]) & kLowBlockMask;
    words[index] ^= difference << 4 * kBlockSize;
    words[index + kBlockSize] ^= difference;
  }
}

void UnpackAwqCodes(const QuantizedModule& module, Range rows, Range columns, uint8_t* output,
                    size_t stride) {
  const size_t words_per_column = CeilDiv(module.num_rows, 8);
  for (int column = 0; column < columns.length; column += 8) {
    for (int row = 0; row < rows.length; row += 8) {
      const size_t first_word =
          (columns.offset + column) * words_per_column + (rows.offset + row) / 8;
      std::array<uint32_t, 8> words;
      for (int index = 0; index < 8; ++index) {
        words[index] = LoadPackedWord(module.codes, first_word + index * words_per_column);
      }
      SwapNibbleBlocks<4, 0x0000ffff>(words);
      SwapNibbleBlocks<2, 0x00ff00ff>(words);
      SwapNibbleBlocks<1, 0x0f0f0f0f>(words);
      for (int index = 0; index < 8; ++index) {
        StoreWordCodes<4>(words[GetAwqNibbleIndex(index)],
                          output + (row + index) * stride + column);
      }
    }
  }
}

// In both formats a word holds consecutive inputs of one output. Each reads in the stored order.
template <int kBits>
void UnpackInputWords(const QuantizedModule& module, Range rows, Range columns, uint8_t* output,
                      size_t stride) {
  constexpr size_t kCodesPerWord = 32 / kBits;
  const size_t first_word = columns.offset / kCodesPerWord;
  const size_t num_words = columns.length / kCodesPerWord;
  const std::byte* const codes = module.codes;
  if (module.scheme.packing == WeightPacking::kGptq) {
    for (size_t word = 0; word < num_words; ++word) {
      const size_t first_index = (first_word + word) * module.num_rows + rows.offset;
      for (int row = 0; row < rows.length; ++row) {
        StoreWordCodes<kBits>(LoadPackedWord(codes, first_index + row),
                              output + row * stride + word * kCodesPerWord);
      }
    }
    return;
  }
  for (int row = 0; row < rows.length; ++row) {
    const size_t first_index =
        (rows.offset + row) * (module.num_columns / kCodesPerWord) + first_word;
    for (size_t word = 0; word < num_words; ++word) {
      StoreWordCodes<kBits>(LoadPackedWord(codes, first_index + word),
                            output + row * stride + word * kCodesPerWord);
    }
  }
}

}  // namespace

bool ConvertUnpackedCodes(DType dtype, const std::byte* input, std::span<uint8_t> output) {
  const uint8_t offset = GetSymmetricZeroPoint(dtype);
  uint8_t all_bits = 0;
  uint8_t nan_flag = 0;
  for (size_t index = 0; index < output.size(); ++index) {
    const uint8_t code = std::to_integer<uint8_t>(input[index]) + offset;
    output[index] = code;
    all_bits |= code;
    nan_flag |= (code & 0x7f) + 1;  // Bit 7 is set for a NaN.
  }
  return dtype == DType::kFp8 ? nan_flag < 0x80 : dtype == DType::kInt8 || all_bits < 16;
}

bool UnpackCodes(const QuantizedModule& module, Range rows, Range columns, uint8_t* output,
                 size_t stride) {
  const DType dtype = module.scheme.dtype;
  if (module.scheme.packing == WeightPacking::kUnpacked) {
    for (int row = 0; row < rows.length; ++row) {
      const std::byte* input = module.codes +
                               static_cast<size_t>(rows.offset + row) * module.num_columns +
                               columns.offset;
      if (!ConvertUnpackedCodes(dtype, input, std::span(output + row * stride, columns.length)))
        return false;
    }
  } else if (module.scheme.packing == WeightPacking::kAwq) {
    UnpackAwqCodes(module, rows, columns, output, stride);
  } else if (dtype == DType::kInt4) {
    UnpackInputWords<4>(module, rows, columns, output, stride);
  } else {
    UnpackInputWords<8>(module, rows, columns, output, stride);
  }
  return true;
}

}  // namespace caravan
