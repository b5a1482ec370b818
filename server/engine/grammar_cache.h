#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "scheduler/constraints/compiled_grammar.h"
#include "scheduler/constraints/mask_scheduler.h"
#include "scheduler/request_params.h"

namespace caravan {

// Compiles grammars on other threads, and caches them for each tenant. A tenant's entries are
// charged to it, and no other tenant can use or evict them. Used only on the engine thread.
class GrammarCache {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const CompiledGrammar>>;
  using TaskPoster = std::function<void(std::move_only_function<void()>)>;

  static constexpr int64_t kMaxTenantBytes = 64 << 20;
  static constexpr absl::Duration kIdleTimeout = absl::Minutes(10);

  // `post_task` must be thread-safe, and must run its argument on the engine thread.
  GrammarCache(JobPoster post_jobs, TaskPoster post_task);

  // Returns null unless params.grammar_source is cached for params.tenant.
  std::shared_ptr<const CompiledGrammar> FindGrammar(const RequestParams& params);

  // Calls `on_result` in a later task, unless the returned subscription is destroyed first. A
  // tenant's requests for one grammar share a compilation, which stops if it has no subscription.
  std::shared_ptr<void> RequestGrammar(const RequestParams& params,
                                       std::function<void(const Result&)> on_result);

  // The time at which the least recently used entry has been idle for kIdleTimeout.
  absl::Time GetNextExpiryTime() const;
  void EvictExpiredGrammars(absl::Time now);

 private:
  struct Compilation;
  struct Subscription;
  struct SharedVocabulary;
  struct Entry;
  using EntryList = std::list<Entry>;
  using Key = std::pair<std::string, std::string>;  // The tenant and the source's digest.

  struct TenantEntries {
    std::list<EntryList::iterator> entries;  // Least recently used first.
    int64_t num_bytes = 0;
  };

  struct Entry {
    Key key;
    std::shared_ptr<const CompiledGrammar> grammar;
    absl::Time last_use_time;
    std::list<EntryList::iterator>::iterator tenant_position;
  };

  void StartCompilation(const Key& key, const std::shared_ptr<Compilation>& compilation);
  void FinishCompilation(const Key& key, const std::shared_ptr<Compilation>& compilation,
                         const Result& result);
  void InsertGrammar(const Key& key, std::shared_ptr<const CompiledGrammar> grammar,
                     const ChargeFactory& create_charge);
  void EvictEntry(EntryList::iterator entry);

  const JobPoster post_jobs_;
  const TaskPoster post_task_;
  const std::shared_ptr<SharedVocabulary> vocabulary_;
  EntryList entries_;  // Least recently used first.
  absl::flat_hash_map<Key, EntryList::iterator> entry_by_key_;
  absl::node_hash_map<std::string, TenantEntries> entries_by_tenant_;
  absl::flat_hash_map<Key, std::weak_ptr<Compilation>> compilations_;
};

}  // namespace caravan
