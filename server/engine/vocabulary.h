#pragma once

#include <memory>

#include "model/tokenizer/tokenizer.h"
#include "scheduler/bad_words/vocabulary_index.h"

namespace caravan {

// Indexes the bytes of the tokens below `vocab_size`, which is the model's number of logits.
std::unique_ptr<const VocabularyIndex> BuildVocabularyIndex(const Tokenizer& tokenizer,
                                                            int vocab_size);

}  // namespace caravan
