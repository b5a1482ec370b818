#include <algorithm>
#include <array>
#include <climits>
#include <random>

#include "kvcache/events/event_log.h"
#include "tests/scheduler/fake_draft_model.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace caravan {
namespace {

constexpr int kVocabSize = FakeRunner::kVocabSize;

// Mirrors the cache from its events, as a router does.
struct EventSubscriber {
  // Returns true if `log` has no unread batch left.
  bool ReadBatches(EventLog& log, int max_batches) {
    for (int i = 0; i < max_batches; ++i) {
      if (!subscription) {
        absl::StatusOr<EventLog::Subscription> new_subscription = log.Subscribe(cursor, tenant);
        if (absl::IsOutOfRange(new_subscription.status()))
          new_subscription = log.Subscribe(cursor = 0, tenant);
        subscription = new_subscription.value();
      }
      const auto next_batch = subscription->ReadNextBatch();
      if (absl::IsDataLoss(next_batch.status())) {
        subscription.reset();
        continue;
      }
      if (!next_batch.value()) return true;
      const uint64_t previous_cursor = std::exchange(cursor, (*next_batch)->sequence_number);
      EXPECT_TRUE(previous_cursor == 0 || cursor == previous_cursor + 1);
      for (const KvEvent& event : (*next_batch)->batch->events) EXPECT_OK(mirror.ApplyEvent(event));
    }
    return false;
  }

  std::optional<absl::string_view> tenant;
  std::optional<EventLog::Subscription> subscription;
  uint64_t cursor = 0;
  CacheMirror mirror;
  bool is_stalled = false;
};

// How often the runs exercised each feature.
struct FeatureCounts {
  int64_t num_steps = 0;
  int64_t num_pauses = 0;
  int64_t num_accepted_tokens = 0;
  int64_t num_model_accepted_tokens = 0;
  int64_t num_draft_model_copies = 0;
  int64_t num_deferred_samplings = 0;
  int64_t num_stop_string_matches = 0;
  int64_t num_rope_crossings = 0;
  int64_t num_completed_grammars = 0;
  int64_t num_late_masks = 0;
  int64_t num_mixed_adapter_steps = 0;
  int64_t num_oversubscribed_steps = 0;  // More sequences were running than a step computes.
  LoadStats loads;
};

// Random requests against a scheduler with random, mostly very small limits.
class RandomWorkload {
 public:
  explicit RandomWorkload(uint64_t seed)
      : generator_(seed),
        oversubscribes_batch_(seed % 10 == 0),
        crosses_rope_length_(seed % 10 == 1) {
    fixture_.scheduler.set_feedback_delay(DrawUniform(0, 3));
    fixture_.scheduler.set_grammar_job_filter([this] {
      const bool is_late = has_late_masks_ && DrawOneIn(4);
      num_late_masks_ += is_late;
      return !is_late;
    });
    fixture_.runner.checks_reads = !has_late_masks_;
    fixture_.scheduler.set_iteration_callback([this] { AdvanceTiers(); });
    draft_model_.accuracy = DrawUniform(3, 10) / 10.0;
    draft_model_.step_callback = [this](const Batch&) {
      draft_latency_ += absl::Microseconds(300);
      fixture_.scheduler.AdvanceClock(absl::Microseconds(300));
    };
    fixture_.runner.set_wait_callback([this](const Batch& batch) {
      completed_batch_ = batch;
      fixture_.scheduler.AdvanceClock(GetStepLatency(batch));
    });
  }

  void RunIterations(int num_iterations, FeatureCounts& counts) {
    SchedulerHarness& scheduler = fixture_.scheduler;
    EventLog log(DrawUniform(1, 60), DrawUniform(1, 20));
    std::array<EventSubscriber, 4> subscribers = {{{}, {}, {}, {.tenant = "1"}}};
    const int mean_arrival_interval = num_tenants_ > 4 ? 2 : DrawUniform(2, 20);
    for (int i = 0; i < num_iterations && !testing::Test::HasFailure(); ++i) {
      while (fixture_.GetStats().num_waiting_sequences < std::max(12, num_tenants_) &&
             DrawOneIn(mean_arrival_interval)) {
        const RequestParams params = DrawRequestParams();
        requests_.push_back({params, &scheduler.AddRequest(params)});
      }
      if (!requests_.empty() && DrawOneIn(15)) {
        const int offset_from_end = DrawUniform(1, std::min<int>(requests_.size(), 15));
        scheduler.CancelRequest(requests_.end()[-offset_from_end].response->id);
      }
      if (DrawOneIn(150)) scheduler->EvictCachedBlocks();
      if (DrawOneIn(150)) scheduler->EvictCachedBlocks("1");
      if (!tiers_.empty() && DrawOneIn(10)) scheduler->EvictCachedBlocks();
      RunAndCheckIteration();
      counts.num_oversubscribed_steps +=
          fixture_.GetStats().num_running_sequences > options_.max_batch_size;
      counts.num_mixed_adapter_steps +=
          std::ranges::adjacent_find(completed_batch_.sequences, std::not_equal_to(),
                                     &BatchSequence::adapter) != completed_batch_.sequences.end();
      CheckEventsRebuildCache(scheduler->cache(), log, subscribers);
    }
    are_loads_slow_ = false;  // The clock now advances only with steps.
    scheduler.RunUntilIdle();

    int64_t num_output_tokens = 0;
    int64_t num_cached_tokens = 0;
    for (const auto& [params, response] : requests_) {
      CheckSoloResult(params, *response);
      num_output_tokens += response->usage.num_output_tokens;
      num_cached_tokens += response->usage.num_cached_tokens;
      for (const GenerationResult::Output& output : response->result.outputs) {
        const RopeLengthRule& rule = options_.rope_length_rule;
        const int num_remaining_tokens = rule.original_length - std::ssize(params.prompt);
        counts.num_rope_crossings += rule.recompute_on_crossing && num_remaining_tokens >= 0 &&
                                     std::ssize(output.tokens) > num_remaining_tokens + 1;
        if (output.finish_reason != FinishReason::kStop) continue;
        counts.num_stop_string_matches += params.stop_tokens.empty() && !params.grammar_source;
        counts.num_completed_grammars +=
            params.grammar_source && output.tokens.back() == FakeRunner::kEosToken;
      }
    }
    const SchedulerTotals totals = fixture_.GetStats().totals;
    EXPECT_EQ(totals.num_generated_tokens, num_output_tokens);
    EXPECT_EQ(fixture_.GetStats().cache.num_hit_tokens, num_cached_tokens);
    counts.num_steps += totals.num_steps;
    const ExternalTierStats tier_stats = fixture_.GetStats().external_tiers;
    for (const LoadStats& loads : {tier_stats.disk_loads, tier_stats.peer_loads}) {
      counts.loads.num_loaded_blocks += loads.num_loaded_blocks;
      counts.loads.num_failed_loads += loads.num_failed_loads;
      counts.loads.num_timed_out_loads += loads.num_timed_out_loads;
    }
    counts.num_late_masks += num_late_masks_;
    counts.num_pauses += totals.num_pauses;
    counts.num_accepted_tokens += totals.num_accepted_tokens;
    counts.num_model_accepted_tokens += totals.num_model_accepted_tokens;
    counts.num_draft_model_copies += draft_model_.num_copies;
    const std::string& calls = fixture_.runner.call_log();
    for (size_t i = calls.find("FWS"); i != std::string::npos; i = calls.find("FWS", i + 1)) {
      ++counts.num_deferred_samplings;
    }
  }

 private:
  struct SubmittedRequest {
    RequestParams params;
    const RecordedResponse* response;
  };

  // Steps are memory-bound, so that drafts have a gain.
  static absl::Duration GetStepLatency(const Batch& batch) {
    return absl::Milliseconds(batch.tokens.empty() ? 0 : 30 + batch.tokens.size());
  }

  // Both bounds are inclusive.
  int DrawUniform(int min, int max) {
    return min + static_cast<int>(generator_() % (max - min + 1));
  }
  bool DrawOneIn(int count) { return DrawUniform(1, count) == 1; }

  SchedulerOptions DrawOptions() {
    SchedulerOptions options;
    if (DrawOneIn(2)) options.policy = SchedulerPolicy::kGuaranteedNoEvict;
    options.max_num_tokens = DrawUniform(1, 40);
    options.max_batch_size = DrawUniform(1, std::min(options.max_num_tokens, 10));
    options.cache = {.num_device_blocks = DrawUniform(2, 24),
                     .tokens_per_block = DrawUniform(1, 6),
                     .enable_block_reuse = !DrawOneIn(6)};
    if (DrawOneIn(5)) {  // The batch fills before the pool does.
      options.max_batch_size = std::min(options.max_batch_size, 4);
      options.cache.num_device_blocks *= 5;
    }
    if (oversubscribes_batch_) {
      options.policy = SchedulerPolicy::kGuaranteedNoEvict;
      options.max_num_tokens = std::max(options.max_num_tokens, 8);
      options.max_batch_size = 4;
      options.cache.num_device_blocks = 300;
    }
    if (DrawOneIn(2)) options.cache.num_host_blocks = DrawUniform(1, 30);
    if (DrawOneIn(2)) options.prefill_limit = {DrawUniform(1, 10), DrawUniform(5, 100)};
    if (DrawOneIn(4)) options.cache.sliding_window = DrawUniform(2, 20);
    if (!DrawOneIn(3)) options.max_speculative_batch_tokens = DrawUniform(2, 30);
    if (options.max_speculative_batch_tokens > 0 && !DrawOneIn(3)) {
      options.draft_model = FakeDraftModel::MakeOptions(&draft_model_);
      if (DrawOneIn(4)) options.draft_model->max_seq_len = DrawUniform(2, 40);
    }
    if (DrawOneIn(3)) options.rope_length_rule = {DrawUniform(1, 30), !DrawOneIn(3)};
    if (crosses_rope_length_) options.rope_length_rule = {DrawUniform(4, 12), true};
    if (options.cache.enable_block_reuse && DrawOneIn(2)) {
      if (!DrawOneIn(4)) tiers_.push_back(std::make_shared<FakeTier>());
      if (DrawOneIn(2)) tiers_.push_back(std::make_shared<FakeTier>("peer"));
      options.external_tiers = {.tiers = {tiers_.begin(), tiers_.end()},
                                .load_timeout = absl::Seconds(DrawUniform(1, 8)),
                                .initial_token_latency = absl::Milliseconds(DrawUniform(0, 500))};
    }
    return options;
  }

  // The engine may sleep only until a load ends, and only if no sequence could run. A scan visits a
  // bounded number of tenants.
  void CheckSleepIsSafe() {
    SchedulerHarness& scheduler = fixture_.scheduler;
    const IterationStats stats = fixture_.GetStats();
    is_waiting_for_loads_ = !scheduler->needs_iteration() && !scheduler->is_idle();
    if (!is_waiting_for_loads_ || num_tenants_ > 30) return;
    EXPECT_GT(stats.num_waiting_by_reason[std::to_underlying(WaitReason::kBlocksLoading)], 0);
    EXPECT_NE(scheduler->GetNextDeadline(), absl::InfiniteFuture());
    for (const WaitReason reason : {WaitReason::kBatchFull, WaitReason::kTokenBudget}) {
      EXPECT_EQ(stats.num_waiting_by_reason[std::to_underlying(reason)], 0);
    }
  }

  // Each tier stores some of the computed blocks, and each load stalls, advances or fails.
  void AdvanceTiers() {
    CheckSleepIsSafe();
    for (const std::shared_ptr<FakeTier>& tier : tiers_) {
      tier->WriteQueuedBlocks(DrawUniform(0, 8));
      tier->AdvanceLoads([this] {
        if (DrawOneIn(20)) return FakeTier::kFailLoad;
        return are_loads_slow_ && !DrawOneIn(3) ? 0 : DrawUniform(1, 12);
      });
    }
  }

  int GetMaxSequenceLength() const {
    constexpr int kMaxLength = 60;
    const KvCacheOptions& cache = options_.cache;
    if (cache.GetMaxBlocksPerSequence(options_.max_num_tokens) <= cache.num_device_blocks) {
      return kMaxLength;
    }
    return std::min(cache.num_device_blocks * cache.tokens_per_block, kMaxLength);
  }

  std::vector<TokenId> DrawPrompt(int max_length) {
    // There are few seeds, so that prompts share prefixes.
    std::vector<TokenId> prompt = MakeRandomTokens(max_length, DrawUniform(1, 3), kVocabSize);
    if (!requests_.empty() && DrawOneIn(4)) {
      const SubmittedRequest& earlier_request =
          requests_[DrawUniform(0, std::ssize(requests_) - 1)];
      std::vector<TokenId> chat_history = earlier_request.params.prompt;
      for (const GenerationResult::Output& output : earlier_request.response->result.outputs) {
        chat_history.append_range(output.tokens);
      }
      prompt.insert_range(prompt.begin(), chat_history);
    }
    const int length = DrawUniform(1, DrawOneIn(2) ? max_length - 1 : (max_length + 2) / 3);
    prompt.resize(length);
    if (DrawOneIn(2)) prompt[DrawUniform(0, length - 1)] = DrawUniform(0, kVocabSize - 1);
    return prompt;
  }

  RequestParams DrawRequestParams() {
    const int max_length = GetMaxSequenceLength();
    RequestParams params = {.prompt = DrawPrompt(max_length)};
    params.max_tokens = DrawUniform(1, max_length - std::ssize(params.prompt));
    if (DrawOneIn(4)) params.num_sequences = DrawUniform(2, 5);
    if (DrawOneIn(6)) {  // Makes MAX_UTILIZATION underestimate the output length.
      params.max_tokens = 1;
      params.num_sequences = 30;
    }
    if (DrawOneIn(2)) params.sampling = {.temperature = 1, .seed = generator_() % 3};
    if (DrawOneIn(3)) params.stop_tokens = {DrawUniform(0, kVocabSize - 1)};
    if (DrawOneIn(4)) {
      std::vector<TokenId> tokens = {DrawUniform(0, kVocabSize - 2)};
      if (DrawOneIn(2)) tokens.push_back(tokens[0] + 1);
      params.stop_strings = {GetTestTokenizer().Decode(tokens, /*skip_special_tokens=*/true)};
    }
    if (DrawOneIn(4)) params.min_tokens = DrawUniform(0, params.max_tokens);
    if (DrawOneIn(8)) params.sampling.frequency_penalty = 1;
    if (DrawOneIn(8)) {
      const int length = DrawUniform(1, 3);
      params.bad_words = {
          FakeRunner::DecodeTokens(MakeRandomTokens(length, generator_(), kVocabSize))};
    }
    if (DrawOneIn(4)) AddConstraint(params);
    if (DrawOneIn(8)) params.num_prompt_logprobs = 0;
    if (DrawOneIn(8)) params.cache_salt = "salt";
    if (DrawOneIn(2)) params.kv_peer = "peer";
    if (has_adapters_ && !DrawOneIn(3)) params.adapter = DrawAdapter();
    if (num_tenants_ > 1) params.tenant = std::to_string(DrawUniform(1, num_tenants_));
    if (DrawOneIn(3)) params.priority = DrawUniform(0, 4) / 4.0F;
    for (int start = DrawUniform(0, 5); DrawOneIn(3); start = params.retention.back().end) {
      params.retention.push_back(
          {start, start + DrawUniform(1, 30), DrawUniform(0, 100),
           DrawOneIn(2) ? absl::Seconds(DrawUniform(0, 40)) : absl::InfiniteDuration()});
    }
    return params;
  }

  // Each pair of adapters has a different name or a different digest, and some have only one.
  std::shared_ptr<const AdapterIdentity> DrawAdapter() {
    const AdapterSlot slot = DrawUniform(0, 2);
    return std::make_shared<AdapterIdentity>(slot == 2 ? "b" : "a", slot == 1 ? "new" : "old",
                                             /*id=*/slot + 1, slot);
  }

  // No grammar forces j, k or l, so the stop tokens and bad words never ban every token.
  void AddConstraint(RequestParams& params) {
    constexpr std::array kRegexes = {"[a-k]*", "([a-j]hgfedc)+", "abcabc[d-k]{1,9}ba",
                                     "(abcdefgh|ba|c)+i?", "a"};
    params.grammar_source = TranslateFakeRegex(kRegexes[DrawUniform(0, kRegexes.size() - 1)]);
    if (!params.stop_tokens.empty()) params.stop_tokens = {DrawUniform(10, FakeRunner::kEosToken)};
    if (!params.bad_words.empty()) params.bad_words = {std::string(DrawUniform(1, 2), 'j')};
  }

  // Checks that the iteration completes at most one step, reports that step's size and time, and
  // leaves the next step in flight when overlap is possible.
  void RunAndCheckIteration() {
    const absl::Duration iteration_gap =
        DrawOneIn(100) ? BlockPool::kTenantIdleTimeout : absl::Seconds(1);
    const bool had_step_in_flight = fixture_.runner.num_steps_in_flight() > 0;
    const bool was_idle = fixture_.scheduler->is_idle();
    const int64_t num_earlier_steps = fixture_.GetStats().totals.num_steps;
    completed_batch_.Clear();
    draft_latency_ = {};
    fixture_.scheduler.AdvanceClock(iteration_gap);
    ASSERT_OK(fixture_.scheduler.RunIteration());

    const IterationStats stats = fixture_.GetStats();
    const StepStats& step = stats.step;
    const int64_t num_steps = stats.totals.num_steps - num_earlier_steps;
    const bool may_have_no_step =
        (has_late_masks_ || is_waiting_for_loads_) && !had_step_in_flight && num_steps == 0;
    EXPECT_EQ(num_steps, was_idle || may_have_no_step ? 0 : 1);
    EXPECT_EQ(step.num_sequences(), completed_batch_.sequences.size());
    EXPECT_EQ(step.num_prefill_tokens + step.num_decode_sequences + step.num_draft_tokens,
              completed_batch_.tokens.size());
    EXPECT_EQ(stats.latency, GetStepLatency(completed_batch_) + draft_latency_ +
                                 (had_step_in_flight ? iteration_gap : absl::ZeroDuration()));

    // Only speculation or a late mask may leave the device idle while a sequence is decoding.
    if (fixture_.runner.max_steps_in_flight() == 1 || fixture_.runner.num_steps_in_flight() > 0 ||
        options_.max_speculative_batch_tokens > 0 || has_late_masks_) {
      return;
    }
    for (const SequenceState& state : fixture_.scheduler->GetSequenceStates()) {
      const int length = state.num_prompt_tokens + state.num_generated_tokens;
      EXPECT_FALSE(state.num_generated_tokens > 0 && state.num_computed_tokens == length - 1);
    }
  }

  // The first subscriber always reads every batch. The other subscribers stall, read partially and
  // reconnect at random, and the last subscriber receives only one tenant's events.
  void CheckEventsRebuildCache(KvCache& cache, EventLog& log,
                               std::span<EventSubscriber> subscribers) {
    log.AppendEvents(cache.TakeEvents());
    CacheMirror expected_mirror;
    CacheMirror expected_tenant_mirror;
    const TenantHash tenant_hash = HashTenant(*subscribers.back().tenant);
    for (const KvEvent& event : cache.BuildSnapshot()) {
      ASSERT_OK(expected_mirror.ApplyEvent(event));
      if (event.tenant_hash != tenant_hash) continue;
      ASSERT_OK(expected_tenant_mirror.ApplyEvent(event));
    }
    for (EventSubscriber& subscriber : subscribers) {
      const bool is_reliable = &subscriber == subscribers.data();
      if (!is_reliable && DrawOneIn(20)) subscriber.is_stalled = !subscriber.is_stalled;
      if (!is_reliable && DrawOneIn(10)) subscriber.subscription.reset();
      if (!is_reliable && DrawOneIn(100)) subscriber = {subscriber.tenant};
      if (subscriber.is_stalled) continue;
      if (subscriber.ReadBatches(log, is_reliable || DrawOneIn(2) ? INT_MAX : DrawUniform(1, 3))) {
        ASSERT_TRUE(subscriber.mirror ==
                    (subscriber.tenant ? expected_tenant_mirror : expected_mirror));
      }
    }
  }

  // A cancelled request must have a prefix of its solo result.
  void CheckSoloResult(const RequestParams& params, const RecordedResponse& response) const {
    ASSERT_TRUE(response.final_status.has_value());
    const GenerationResult solo_result =
        ComputeSoloResult(params, &GetTestTokenizer(), options_.rope_length_rule);
    if (!absl::IsCancelled(*response.final_status)) {
      ASSERT_OK(*response.final_status);
      ASSERT_EQ(response.result, solo_result);
    }
    for (size_t i = 0; i < response.result.outputs.size(); ++i) {
      ASSERT_TRUE(std::ranges::starts_with(solo_result.outputs[i].tokens,
                                           response.result.outputs[i].tokens));
    }
  }

  std::mt19937_64 generator_;
  // Selects limits under which tenants share a full batch, which random limits rarely reach.
  const bool oversubscribes_batch_;
  const bool crosses_rope_length_;  // Likewise for sequences that outgrow their RoPE frequencies.
  const int num_tenants_ = oversubscribes_batch_ ? 3
                           : DrawOneIn(3)        ? 1
                                                 : DrawUniform(2, DrawOneIn(10) ? 60 : 4);
  const bool has_late_masks_ = DrawOneIn(3);
  const bool has_adapters_ = DrawOneIn(2);
  int64_t num_late_masks_ = 0;
  bool are_loads_slow_ = DrawOneIn(2);
  bool is_waiting_for_loads_ = false;  // After the last iteration, before its feedback.
  std::vector<std::shared_ptr<FakeTier>> tiers_;
  const SchedulerOptions options_ = DrawOptions();
  SchedulerFixture fixture_{options_, /*max_steps_in_flight=*/DrawUniform(1, 2),
                            &GetTestTokenizer()};
  FakeDraftModel draft_model_{options_, fixture_.runner};
  absl::Duration draft_latency_;  // In the current iteration.
  std::vector<SubmittedRequest> requests_;
  Batch completed_batch_;  // The batch that the current iteration completed.
};

// The environment variables select a longer run, or one shard of it.
TEST(RandomSchedulerTest, EveryIterationKeepsTheInvariantsAndEveryResultMatchesItsSoloResult) {
  const int first_seed = std::stoi(GetEnv("CARAVAN_TEST_FIRST_SEED", "0"));
  const int num_seeds = std::stoi(GetEnv("CARAVAN_TEST_SEEDS", "400"));
  FeatureCounts counts;
  for (int seed = first_seed; seed < first_seed + num_seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomWorkload(seed).RunIterations(400, counts);
  }
  std::cout << counts.num_steps << " steps, " << counts.num_pauses << " pauses, "
            << counts.num_accepted_tokens << " accepted draft tokens, "
            << counts.num_model_accepted_tokens << " of them from a draft model, "
            << counts.num_deferred_samplings << " deferred samplings, "
            << counts.num_stop_string_matches << " stop string matches, "
            << counts.num_rope_crossings << " RoPE crossings, " << counts.num_oversubscribed_steps
            << " oversubscribed steps, " << counts.num_completed_grammars << " completed grammars, "
            << counts.num_late_masks << " late masks, " << counts.num_mixed_adapter_steps
            << " steps with mixed adapters, " << counts.loads.num_loaded_blocks
            << " loaded blocks, " << counts.loads.num_failed_loads << " failed loads, "
            << counts.loads.num_timed_out_loads << " timed-out loads\n";
  EXPECT_GT(counts.loads.num_loaded_blocks, num_seeds);
  EXPECT_GT(counts.loads.num_failed_loads, num_seeds / 10);
  EXPECT_GT(counts.loads.num_timed_out_loads, num_seeds / 10);
  EXPECT_GT(counts.num_pauses, num_seeds);
  EXPECT_GT(counts.num_accepted_tokens - counts.num_model_accepted_tokens, num_seeds);
  EXPECT_GT(counts.num_model_accepted_tokens, num_seeds);
  EXPECT_GT(counts.num_draft_model_copies, num_seeds);
  EXPECT_GT(counts.num_deferred_samplings, num_seeds);
  EXPECT_GT(counts.num_stop_string_matches, num_seeds);
  EXPECT_GT(counts.num_completed_grammars, num_seeds);
  EXPECT_GT(counts.num_late_masks, num_seeds);
  EXPECT_GT(counts.num_mixed_adapter_steps, num_seeds);
  EXPECT_GT(counts.num_rope_crossings, num_seeds / 2);
  EXPECT_GT(counts.num_oversubscribed_steps, num_seeds / 2);
}

}  // namespace
}  // namespace caravan
