#include "server/engine/vocabulary.h"

#include <vector>

namespace caravan {

std::unique_ptr<const VocabularyIndex> BuildVocabularyIndex(const Tokenizer& tokenizer,
                                                            int vocab_size) {
  std::vector<VocabularyToken> tokens(vocab_size);
  for (TokenId id = 0; id < vocab_size; ++id) {
    tokens[id].bytes = tokenizer.DecodeTokenBytes(id, /*skip_special_tokens=*/true);
    tokens[id].is_special = tokens[id].bytes.empty();
    if (tokens[id].is_special) {
      tokens[id].bytes = tokenizer.DecodeTokenBytes(id, /*skip_special_tokens=*/false);
    }
  }
  return std::make_unique<const VocabularyIndex>(tokens);
}

}  // namespace caravan
