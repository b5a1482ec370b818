#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/strings/string_view.h"
#include "base/ids.h"

namespace caravan {

// Identifies a block's contents. `parent` represents all earlier tokens, so only a root block,
// whose parent is kNoBlock, has a salt. A partial block has fewer tokens and no children.
struct BlockKey {
  BlockId parent;
  absl::string_view salt;
  std::span<const TokenId> tokens;
};

// Indexes blocks by their contents. It compares tokens and never hashes, so a hash collision cannot
// cause a cache hit.
class PrefixTree {
 public:
  // Orders siblings by salt and tokens. Either operand may be a BlockId or a BlockKey.
  struct ByKey {
    using is_transparent = void;

    template <typename A, typename B>
    bool operator()(const A& a, const B& b) const {
      return IsLess(GetKey(a), GetKey(b));
    }

    static bool IsLess(const BlockKey& a, const BlockKey& b);
    static BlockKey GetKey(const BlockKey& key) { return key; }
    BlockKey GetKey(BlockId block) const { return tree->GetKey(block); }

    const PrefixTree* tree;
  };
  using Children = absl::btree_set<BlockId, ByKey>;

  struct Match {
    BlockId block = kNoBlock;
    int num_tokens = 0;
  };

  explicit PrefixTree(int tokens_per_block) : tokens_per_block_(tokens_per_block) {}
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;

  bool Contains(BlockId block) const {
    return block < nodes_.size() && nodes_[block].num_tokens > 0;
  }

  // The key is valid until the tree changes.
  BlockKey GetKey(BlockId block) const;

  // The children of kNoBlock are the root blocks.
  const Children& GetChildren(BlockId parent) const {
    return parent == kNoBlock ? roots_ : nodes_[parent].children;
  }

  // Returns the block with key.parent and key.salt that has the longest common prefix with
  // key.tokens.
  Match FindLongestMatch(const BlockKey& key) const;

  // Neither `block` nor `key` may be present.
  void InsertBlock(BlockId block, const BlockKey& key);

  // Moves the key and children of `old_block` to `new_block`, which must not be present.
  void ReplaceBlock(BlockId old_block, BlockId new_block);

  // `block` must have no children.
  void EraseBlock(BlockId block);

 private:
  struct Node {
    BlockId parent = kNoBlock;
    int num_tokens = 0;
    std::string salt;
    Children children;
  };

  Children& GetSiblings(BlockId block) {
    return nodes_[block].parent == kNoBlock ? roots_ : nodes_[nodes_[block].parent].children;
  }
  void EnsureNodeExists(BlockId block);

  const int tokens_per_block_;
  Children roots_{ByKey{this}};
  std::vector<Node> nodes_;      // [blocks]
  std::vector<TokenId> tokens_;  // [blocks][tokens_per_block]
};

}  // namespace caravan
