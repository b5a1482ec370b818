#include "cli/bench/text_workload.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/numbers.h"
#include "base/status.h"
#include "base/utf8.h"

namespace caravan {
namespace {

// Together, these give at least a million different beginnings of a prompt.
constexpr int kNumRandomWords = 3;
constexpr int kMinDistinctWords = 100;

}  // namespace

absl::StatusOr<TextRequestGenerator> TextRequestGenerator::Create(const TextWorkload& workload,
                                                                  absl::string_view text) {
  RETURN_IF_ERROR(CheckUtf8("the text", text));
  TextRequestGenerator generator(workload);
  generator.words_ = absl::StrSplit(text, absl::ByAnyChar(" \t\n\v\f\r"), absl::SkipEmpty());
  if (std::ssize(generator.words_) < workload.num_prompt_words) {
    return InvalidArgument("the text has %d words, but the workload %s requires %d",
                           generator.words_.size(), workload.name, workload.num_prompt_words);
  }
  const std::set<std::string> distinct_words(generator.words_.begin(), generator.words_.end());
  if (distinct_words.size() < kMinDistinctWords) {
    return InvalidArgument("the text has %d distinct words, but at least %d are required",
                           distinct_words.size(), kMinDistinctWords);
  }
  generator.distinct_words_.assign(distinct_words.begin(), distinct_words.end());
  return generator;
}

std::vector<BenchmarkRequest> TextRequestGenerator::GenerateRequests(uint64_t seed) const {
  uint64_t random_state = Mix64(seed);
  size_t word_index = 0;
  std::vector<BenchmarkRequest> requests(workload_.num_requests,
                                         {.max_tokens = workload_.num_output_tokens});
  for (BenchmarkRequest& request : requests) {
    for (int i = 0; i < workload_.num_prompt_words; ++i) {
      absl::StrAppend(&request.prompt, i == 0 ? "" : " ",
                      i < kNumRandomWords
                          ? distinct_words_[Mix64(random_state++) % distinct_words_.size()]
                          : words_[word_index++ % words_.size()]);
    }
  }
  return requests;
}

}  // namespace caravan
