#include "kvcache/prefix_tree.h"

#include <algorithm>
#include <iterator>

namespace caravan {

bool PrefixTree::ByKey::IsLess(const BlockKey& a, const BlockKey& b) {
  if (a.salt != b.salt) return a.salt < b.salt;
  return std::ranges::lexicographical_compare(a.tokens, b.tokens);
}

BlockKey PrefixTree::GetKey(BlockId block) const {
  const Node& node = nodes_[block];
  const size_t token_offset = static_cast<size_t>(block) * tokens_per_block_;
  return {node.parent, node.salt, std::span(tokens_).subspan(token_offset, node.num_tokens)};
}

PrefixTree::Match PrefixTree::FindLongestMatch(const BlockKey& key) const {
  Match best_match;
  const auto update_best_match = [&](BlockId block) {
    const BlockKey candidate = GetKey(block);
    const int num_tokens =
        std::ranges::mismatch(key.tokens, candidate.tokens).in1 - key.tokens.begin();
    if (candidate.salt == key.salt && num_tokens > best_match.num_tokens) {
      best_match = {block, num_tokens};
    }
  };
  // In sorted order, the longest common prefix is with an adjacent key.
  const Children& children = GetChildren(key.parent);
  const auto next = children.lower_bound(key);
  if (next != children.begin()) update_best_match(*std::prev(next));
  if (next != children.end()) update_best_match(*next);
  return best_match;
}

void PrefixTree::InsertBlock(BlockId block, const BlockKey& key) {
  EnsureNodeExists(block);
  Node& node = nodes_[block];
  node.parent = key.parent;
  node.num_tokens = std::ssize(key.tokens);
  node.salt = std::string(key.salt);
  std::ranges::copy(key.tokens, &tokens_[static_cast<size_t>(block) * tokens_per_block_]);
  GetSiblings(block).insert(block);
}

void PrefixTree::ReplaceBlock(BlockId old_block, BlockId new_block) {
  EnsureNodeExists(new_block);  // Reallocating inside InsertBlock would invalidate the key.
  GetSiblings(old_block).erase(old_block);
  InsertBlock(new_block, GetKey(old_block));
  nodes_[new_block].children.swap(nodes_[old_block].children);
  for (const BlockId child : nodes_[new_block].children) nodes_[child].parent = new_block;
  nodes_[old_block].num_tokens = 0;
}

void PrefixTree::EraseBlock(BlockId block) {
  GetSiblings(block).erase(block);
  nodes_[block].num_tokens = 0;
}

void PrefixTree::EnsureNodeExists(BlockId block) {
  while (nodes_.size() <= block) nodes_.push_back({.children = Children(ByKey{this})});
  tokens_.resize(nodes_.size() * tokens_per_block_);
}

}  // namespace caravan
