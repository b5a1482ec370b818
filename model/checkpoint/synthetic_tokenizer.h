#pragma once

#include <string>

namespace caravan {

inline constexpr char kSyntheticEosToken[] = "<|endoftext|>";
inline constexpr int kMinSyntheticVocabSize = 257;

// Returns a byte-level BPE tokenizer.json. Ids 0 to 255 are the byte values, the last id is the
// special EOS token, and the remaining ids are merges of printable ASCII, in order of length.
std::string BuildSyntheticTokenizerJson(int vocab_size);

}  // namespace caravan
