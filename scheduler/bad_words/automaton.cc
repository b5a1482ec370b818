#include "scheduler/bad_words/automaton.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <ranges>

namespace caravan {
namespace {

// Returns the size of is_boundary_ in bits. std::vector<bool> allocates at least 64 bits.
size_t GetBoundaryBufferSize(size_t max_word_bytes) {
  return std::bit_ceil(std::max<size_t>(max_word_bytes, 64));
}

// Includes the root. `words` must be in ascending order.
size_t CountTrieNodes(std::span<const absl::string_view> words) {
  size_t num_nodes = 1;
  absl::string_view previous_word;
  for (const absl::string_view word : words) {
    num_nodes += word.end() - std::ranges::mismatch(word, previous_word).in1;
    previous_word = word;
  }
  return num_nodes;
}

}  // namespace

int64_t BadWordAutomaton::EstimateHeapBytes(std::span<const std::string> words, int vocab_size) {
  int64_t max_num_nodes = 2;  // The root and the sentinel.
  for (const std::string& word : words) max_num_nodes += std::ssize(word);
  // Each byte of a word adds at most a node, its offset in completions_, and one completion.
  return max_num_nodes * (sizeof(Node) + 2 * sizeof(int)) +
         GetBitmaskWordCount(vocab_size) * sizeof(BitmaskWord);
}

BadWordAutomaton::BadWordAutomaton(std::span<const std::string> words,
                                   const VocabularyIndex& vocabulary)
    : vocabulary_(vocabulary),
      allowed_tokens_(GetBitmaskWordCount(vocabulary.vocab_size()), ~BitmaskWord{0}) {
  std::vector<absl::string_view> sorted_words(words.begin(), words.end());
  std::ranges::sort(sorted_words);
  sorted_words.erase(std::ranges::unique(sorted_words).begin(), sorted_words.end());
  for (const absl::string_view word : sorted_words) {
    vocabulary.EraseTokensContaining(word, allowed_tokens_);
    max_word_bytes_ = std::max<int>(max_word_bytes_, word.size());
  }
  BuildCompletions(sorted_words, BuildTrie(sorted_words));
}

int64_t BadWordAutomaton::CountHeapBytes() const {
  return nodes_.capacity() * sizeof(Node) + completions_.CountHeapBytes() +
         allowed_tokens_.capacity() * sizeof(BitmaskWord);
}

std::vector<bool> BadWordAutomaton::BuildTrie(std::span<const absl::string_view> words) {
  const size_t num_nodes = CountTrieNodes(words);
  std::vector<bool> is_word_node(num_nodes);
  nodes_.reserve(num_nodes + 1);
  nodes_.emplace_back();
  // For each node whose children are not yet built, the words that have it as a prefix.
  std::deque<std::span<const absl::string_view>> queue = {words};
  for (int parent = kRootNode; !queue.empty(); ++parent) {
    std::span<const absl::string_view> parent_words = queue.front();
    queue.pop_front();
    const uint16_t depth = nodes_[parent].depth;
    nodes_[parent].first_child = std::ssize(nodes_);
    if (parent_words.front().size() == depth) {
      is_word_node[parent] = true;
      parent_words = parent_words.subspan(1);
    }
    const auto have_same_byte = [depth](absl::string_view a, absl::string_view b) {
      return a[depth] == b[depth];
    };
    for (const auto child_words : std::views::chunk_by(parent_words, have_same_byte)) {
      const uint8_t byte = child_words.front()[depth];
      const int suffix_link =
          parent == kRootNode ? kRootNode : GetNextNode(nodes_[parent].suffix_link, byte);
      nodes_.push_back(
          {.suffix_link = suffix_link, .depth = static_cast<uint16_t>(depth + 1), .byte = byte});
      queue.emplace_back(child_words);
    }
  }
  nodes_.push_back({.first_child = static_cast<int>(num_nodes)});
  return is_word_node;
}

void BadWordAutomaton::BuildCompletions(std::span<const absl::string_view> words,
                                        const std::vector<bool>& is_word_node) {
  std::vector<CsrLists::Entry> entries;
  std::vector<int> prefix_nodes;  // [depth]
  for (const absl::string_view word : words) {
    prefix_nodes = {kRootNode};
    for (const char byte : word) prefix_nodes.push_back(GetNextNode(prefix_nodes.back(), byte));

    // A bad word that is a suffix of `word`, from a word boundary, matches whenever `word` does.
    // Omitting the completions that it implies keeps nested words from multiplying a step's cost.
    const std::vector<bool> is_boundary = FindWordBoundaries(word);
    int suffix = nodes_[prefix_nodes.back()].suffix_link;
    while (suffix != kRootNode &&
           !(is_word_node[suffix] && is_boundary[word.size() - nodes_[suffix].depth])) {
      suffix = nodes_[suffix].suffix_link;
    }

    const int max_completion_bytes = std::min<int>(word.size() - 1, vocabulary_.max_token_bytes());
    for (int num_bytes = nodes_[suffix].depth + 1; num_bytes <= max_completion_bytes; ++num_bytes) {
      const size_t depth = word.size() - num_bytes;
      if (const auto completion = vocabulary_.FindPrefix(word.substr(depth))) {
        entries.push_back({prefix_nodes[depth], *completion});
      }
    }
  }
  completions_ = CsrLists(std::ssize(is_word_node), entries);
}

int BadWordAutomaton::GetNextNode(int node, uint8_t byte) const {
  while (true) {
    const auto children_end = nodes_.begin() + nodes_[node + 1].first_child;
    const auto child = std::ranges::lower_bound(nodes_.begin() + nodes_[node].first_child,
                                                children_end, byte, {}, &Node::byte);
    if (child != children_end && child->byte == byte) return child - nodes_.begin();
    if (node == kRootNode) return kRootNode;
    node = nodes_[node].suffix_link;
  }
}

int64_t BadWordMatcher::EstimateHeapBytes(std::span<const std::string> words) {
  return GetBoundaryBufferSize(std::ranges::max_element(words, {}, std::ranges::size)->size()) / 8;
}

BadWordMatcher::BadWordMatcher(const BadWordAutomaton& automaton, std::span<const TokenId> prompt)
    : automaton_(&automaton), is_boundary_(GetBoundaryBufferSize(automaton.max_word_bytes_)) {
  size_t start = prompt.size();
  for (size_t num_bytes = 0; start > 0 && num_bytes < automaton.max_word_bytes_;) {
    num_bytes += automaton.vocabulary_.GetTokenBytes(prompt[--start]).size();
  }
  for (const TokenId token : prompt.subspan(start)) AppendToken(token);
}

void BadWordMatcher::AppendToken(TokenId token) {
  const VocabularyIndex& vocabulary = automaton_->vocabulary_;
  for (const auto [offset, byte] : std::views::enumerate(vocabulary.GetTokenBytes(token))) {
    is_boundary_[num_bytes_++ & (is_boundary_.size() - 1)] =
        vocabulary.IsWordBoundary(token, offset);
    node_ = automaton_->GetNextNode(node_, byte);
  }
}

void BadWordMatcher::EraseCompletions(std::span<BitmaskWord> bitmask) const {
  const VocabularyIndex& vocabulary = automaton_->vocabulary_;
  // Erasing each completion once bounds the work by the size of the vocabulary.
  std::vector<bool> is_erased(vocabulary.num_substrings());
  for (int node = FindNodeWithCompletions(node_); node != BadWordAutomaton::kRootNode;
       node = FindNodeWithCompletions(automaton_->nodes_[node].suffix_link)) {
    for (const VocabularyIndex::SubstringId completion : automaton_->completions_[node]) {
      if (is_erased[completion]) continue;
      is_erased[completion] = true;
      vocabulary.EraseTokensWithPrefix(completion, bitmask);
    }
  }
}

int BadWordMatcher::FindNodeWithCompletions(int node) const {
  for (; node != BadWordAutomaton::kRootNode; node = automaton_->nodes_[node].suffix_link) {
    const size_t start = num_bytes_ - automaton_->nodes_[node].depth;
    if (!automaton_->completions_[node].empty() &&
        is_boundary_[start & (is_boundary_.size() - 1)]) {
      break;
    }
  }
  return node;
}

}  // namespace caravan
