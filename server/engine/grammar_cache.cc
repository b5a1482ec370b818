#include "server/engine/grammar_cache.h"

#include <mutex>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/status.h"

namespace caravan {

// Owned by its subscriptions.
struct GrammarCache::Compilation {
  const std::shared_ptr<const GrammarSource> source;
  const ChargeFactory create_charge;
  std::vector<std::weak_ptr<Subscription>> subscriptions;
};

struct GrammarCache::Subscription {
  std::shared_ptr<Compilation> compilation;
  std::function<void(const Result&)> on_result;
};

// The first compilation builds `vocabulary`, so a server without constraints never allocates it.
struct GrammarCache::SharedVocabulary {
  std::shared_ptr<const GrammarVocabulary> GetOrBuild(const VocabularyIndex& index) {
    const std::scoped_lock lock(mutex);
    if (vocabulary == nullptr) vocabulary = std::make_shared<GrammarVocabulary>(index);
    return vocabulary;
  }

  std::mutex mutex;
  std::shared_ptr<const GrammarVocabulary> vocabulary;
};

GrammarCache::GrammarCache(JobPoster post_jobs, TaskPoster post_task)
    : post_jobs_(std::move(post_jobs)),
      post_task_(std::move(post_task)),
      vocabulary_(std::make_shared<SharedVocabulary>()) {}

std::shared_ptr<const CompiledGrammar> GrammarCache::FindGrammar(const RequestParams& params) {
  const auto match = entry_by_key_.find(Key(params.tenant, params.grammar_source->digest));
  if (match == entry_by_key_.end()) return nullptr;
  const EntryList::iterator entry = match->second;
  entry->last_use_time = GetMonotonicTime();
  entries_.splice(entries_.end(), entries_, entry);
  auto& tenant_entries = entries_by_tenant_[params.tenant].entries;
  tenant_entries.splice(tenant_entries.end(), tenant_entries, entry->tenant_position);
  return entry->grammar;
}

std::shared_ptr<void> GrammarCache::RequestGrammar(const RequestParams& params,
                                                   std::function<void(const Result&)> on_result) {
  const Key key(params.tenant, params.grammar_source->digest);
  std::shared_ptr<Compilation> compilation = compilations_[key].lock();
  if (compilation == nullptr) {
    compilation = std::make_shared<Compilation>(params.grammar_source, params.create_memory_charge);
    compilations_[key] = compilation;
    StartCompilation(key, compilation);
  }
  auto subscription = std::make_shared<Subscription>(compilation, std::move(on_result));
  std::erase_if(compilation->subscriptions,
                [](const auto& weak_subscription) { return weak_subscription.expired(); });
  compilation->subscriptions.push_back(subscription);
  return subscription;
}

void GrammarCache::StartCompilation(const Key& key,
                                    const std::shared_ptr<Compilation>& compilation) {
  const auto compile_grammar = [vocabulary = vocabulary_](
                                   const std::weak_ptr<Compilation>& weak_compilation,
                                   YieldFunction yield) -> Result {
    const auto yield_unless_cancelled = [&] {
      return weak_compilation.expired()
                 ? absl::CancelledError("the compilation has no subscription")
                 : yield();
    };
    RETURN_IF_ERROR(yield_unless_cancelled());  // Even the first time slice must not delay masks.
    std::shared_ptr<Compilation> inputs = weak_compilation.lock();
    if (inputs == nullptr) return yield_unless_cancelled();
    const std::shared_ptr<const GrammarSource> source = inputs->source;
    ChargeResizer charge = inputs->create_charge ? inputs->create_charge() : nullptr;
    inputs.reset();
    return CompiledGrammar::Compile(*source, vocabulary->GetOrBuild(*source->vocabulary), {},
                                    std::move(charge), yield_unless_cancelled);
  };
  std::vector<GrammarJob> jobs(1);
  jobs.front().queue_name = "compile:" + key.first;
  jobs.front().run = [this, key, compile_grammar,
                      weak_compilation = std::weak_ptr(compilation)](YieldFunction yield) {
    post_task_([this, key, weak_compilation, result = compile_grammar(weak_compilation, yield)] {
      FinishCompilation(key, weak_compilation.lock(), result);
    });
  };
  post_jobs_(std::move(jobs));
}

void GrammarCache::FinishCompilation(const Key& key,
                                     const std::shared_ptr<Compilation>& compilation,
                                     const Result& result) {
  // After a cancellation, `key` may belong to a later compilation.
  if (compilation != nullptr || compilations_[key].expired()) compilations_.erase(key);
  if (compilation == nullptr) return;
  if (result.ok()) InsertGrammar(key, *result, compilation->create_charge);
  for (const std::weak_ptr<Subscription>& weak_subscription : compilation->subscriptions) {
    if (const auto subscription = weak_subscription.lock()) subscription->on_result(result);
  }
}

// A full account would reject the tenant's requests, so the tenant's entries are also evicted until
// its account has three times their size free.
void GrammarCache::InsertGrammar(const Key& key, std::shared_ptr<const CompiledGrammar> grammar,
                                 const ChargeFactory& create_charge) {
  if (entry_by_key_.contains(key)) return;
  TenantEntries& tenant = entries_by_tenant_[key.first];
  tenant.num_bytes += grammar->num_bytes();
  const auto entry = entries_.insert(entries_.end(), {key, std::move(grammar), GetMonotonicTime()});
  entry->tenant_position = tenant.entries.insert(tenant.entries.end(), entry);
  entry_by_key_[key] = entry;

  // Evicting the last entry destroys `tenant`.
  for (size_t num_entries = tenant.entries.size(); num_entries > 0; --num_entries) {
    if (tenant.num_bytes <= kMaxTenantBytes &&
        (!create_charge || create_charge()(3 * tenant.num_bytes).ok())) {
      return;
    }
    EvictEntry(tenant.entries.front());
  }
}

void GrammarCache::EvictEntry(EntryList::iterator entry) {
  const auto tenant = entries_by_tenant_.find(entry->key.first);
  tenant->second.num_bytes -= entry->grammar->num_bytes();
  tenant->second.entries.erase(entry->tenant_position);
  if (tenant->second.entries.empty()) entries_by_tenant_.erase(tenant);
  entry_by_key_.erase(entry->key);
  entries_.erase(entry);
}

absl::Time GrammarCache::GetNextExpiryTime() const {
  return entries_.empty() ? absl::InfiniteFuture() : entries_.front().last_use_time + kIdleTimeout;
}

void GrammarCache::EvictExpiredGrammars(absl::Time now) {
  while (!entries_.empty() && GetNextExpiryTime() <= now) EvictEntry(entries_.begin());
}

}  // namespace caravan
