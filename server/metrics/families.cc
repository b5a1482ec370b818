#include "server/metrics/families.h"

#include <cmath>
#include <memory>
#include <string>
#include <utility>

#include "base/logging.h"

namespace caravan {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

// One value of a family's label, and the sample for it.
struct Series {
  template <typename Number>
  Series(const char* label_value, const Number& value) : label_value(label_value), value(value) {}

  const char* label_value;
  double value;
};

// Appends metric families, and adds `common_labels` to every series.
class FamilyWriter {
 public:
  FamilyWriter(std::vector<MetricFamily>& families, Labels common_labels)
      : families_(families), common_labels_(std::move(common_labels)) {}

  void AddCounter(const char* name, const char* help, double value) {
    BeginFamily(name, help, MetricType::Counter);
    AddSample(value);
  }

  void AddGauge(const char* name, const char* help, double value) {
    BeginFamily(name, help, MetricType::Gauge);
    AddSample(value);
  }

  void AddLabeledFamily(MetricType type, const char* name, const char* help, const char* label,
                        const std::vector<Series>& series) {
    BeginFamily(name, help, type);
    for (const Series& entry : series) {
      AddSample(entry.value).label.push_back({label, entry.label_value});
    }
  }

  void AddHistogram(const char* name, const char* help, const Histogram& histogram) {
    BeginFamily(name, help, MetricType::Histogram);
    ClientMetric::Histogram& data = AddSample(0).histogram;
    const std::span<const double> bounds = histogram.upper_bounds;
    for (size_t i = 0; i < histogram.bucket_counts.size(); ++i) {
      data.sample_count += histogram.bucket_counts[i];
      data.bucket.push_back({data.sample_count, i < bounds.size() ? bounds[i] : HUGE_VAL});
    }
    data.sample_sum = histogram.sum;
  }

 private:
  void BeginFamily(const char* name, const char* help, MetricType type) {
    families_.push_back({name, help, type});
  }

  // The family's type selects whether counter.value or gauge.value is serialized.
  ClientMetric& AddSample(double value) {
    ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label = common_labels_;
    metric.counter.value = metric.gauge.value = value;
    return metric;
  }

  std::vector<MetricFamily>& families_;
  const Labels common_labels_;
};

void WriteKvEventMetrics(FamilyWriter& writer, const KvEventCounters& counters) {
  writer.AddCounter("caravan_kv_event_batches_total",
                    "Batches of KV events published over ZeroMQ, including heartbeats.",
                    counters.batch_count);
  writer.AddCounter("caravan_kv_event_checkpoints_total",
                    "Times that the whole cache was published again for a subscriber.",
                    counters.checkpoint_count);
  writer.AddLabeledFamily(MetricType::Counter, "caravan_kv_event_requests_total",
                          "Requests to the ZeroMQ replay and snapshot endpoints.", "kind",
                          {{"replay", counters.replay_request_count},
                           {"snapshot", counters.snapshot_request_count},
                           {"invalid", counters.invalid_request_count}});
}

void WriteMemoryMetrics(FamilyWriter& writer, const char* name, const char* label,
                        const v1::MemoryStats& memory) {
  writer.AddLabeledFamily(MetricType::Gauge, name, "Bytes of resident, GPU and pinned memory.",
                          label,
                          {{"cpu", memory.cpu_bytes()},
                           {"gpu", memory.gpu_bytes()},
                           {"pinned", memory.pinned_bytes()}});
}

// The gauges of TensorRT-LLM's Triton back end, which existing dashboards and gateways read.
void WriteTritonGauges(FamilyWriter writer, const v1::IterationStats& stats) {
  // Per-step gauges are 0 while idle, because the last step's values would otherwise persist.
  const v1::IterationStats& step =
      stats.active_requests() > 0 ? stats : v1::IterationStats::default_instance();
  const v1::TierStats& device = stats.kv_cache().device();
  writer.AddLabeledFamily(
      MetricType::Gauge, "nv_trt_llm_kv_cache_block_metrics", "KV blocks on the device.",
      "kv_cache_block_type",
      {{"max", device.max_blocks()},
       {"free", device.free_blocks()},
       {"used", device.used_blocks()},
       {"reused", stats.kv_cache().reused_blocks()},
       {"tokens_per", stats.kv_cache().tokens_per_block()},
       {"fraction", static_cast<double>(device.used_blocks()) / device.max_blocks()}});
  writer.AddLabeledFamily(MetricType::Gauge, "nv_trt_llm_request_metrics",
                          "Requests at the last step.", "request_type",
                          {{"active", stats.active_requests()},
                           {"max", stats.max_batch_size()},
                           {"scheduled", step.scheduled_sequences()},
                           {"context", step.context_sequences()},
                           {"waiting", stats.waiting_sequences()}});
  writer.AddLabeledFamily(MetricType::Gauge, "nv_trt_llm_inflight_batcher_metrics",
                          "The last step's batch.", "inflight_batcher_specific_metric",
                          {{"total_context_tokens", step.context_tokens()},
                           {"generation_requests", step.generating_sequences()},
                           {"paused_requests", stats.paused_sequences()}});
  WriteMemoryMetrics(writer, "nv_trt_llm_runtime_memory_metrics", "memory_type", stats.memory());
}

void WriteRequestMetrics(FamilyWriter& writer, const v1::IterationStats& stats,
                         const MetricsRecorder& recorder) {
  const FinishReasonCounters& finished = recorder.finished_requests;
  const v1::WaitingByReason& waiting = stats.waiting_by_reason();
  writer.AddCounter("caravan_requests_total", "Requests accepted.", stats.totals().new_requests());
  writer.AddLabeledFamily(MetricType::Counter, "caravan_finished_requests_total", "Requests ended.",
                          "reason",
                          {{"stop", finished.stop_count},
                           {"length", finished.length_count},
                           {"cancelled", finished.cancelled_count},
                           {"error", finished.error_count}});
  writer.AddLabeledFamily(MetricType::Counter, "caravan_refused_calls_total",
                          "Calls rejected, or cancelled because the client stalled.", "reason",
                          {{"unauthenticated", recorder.rejected_calls.unauthenticated_count},
                           {"invalid", recorder.rejected_calls.invalid_count},
                           {"over_limit", recorder.rejected_calls.over_limit_count},
                           {"stalled", recorder.rejected_calls.stalled_count}});
  writer.AddGauge("caravan_active_requests", "Requests running or queued.",
                  stats.active_requests());
  writer.AddGauge("caravan_running_sequences", "Sequences admitted to the batch.",
                  stats.running_sequences());
  writer.AddGauge("caravan_max_batch_size", "The limit on running sequences.",
                  stats.max_batch_size());
  writer.AddLabeledFamily(MetricType::Gauge, "caravan_waiting_sequences",
                          "Sequences queued, including paused sequences.", "reason",
                          {{"batch_full", waiting.batch_full()},
                           {"token_budget", waiting.token_budget()},
                           {"blocks_reserved", waiting.blocks_reserved()},
                           {"blocks_in_use", waiting.blocks_in_use()},
                           {"prefix_computing", waiting.prefix_computing()},
                           {"blocks_loading", waiting.blocks_loading()}});
  writer.AddGauge("caravan_paused_sequences", "Sequences queued to resume.",
                  stats.paused_sequences());
  writer.AddCounter("caravan_pauses_total", "Sequences paused to free their blocks.",
                    stats.totals().pauses());
}

void WriteStepMetrics(FamilyWriter& writer, const v1::Totals& totals,
                      const MetricsRecorder& recorder) {
  writer.AddCounter("caravan_steps_total", "Steps of the model.", totals.steps());
  writer.AddCounter("caravan_prompt_tokens_total",
                    "Prompt tokens of requests that produced a first token.",
                    recorder.num_prompt_tokens);
  writer.AddCounter("caravan_cached_prompt_tokens_total", "Prompt tokens found in the KV cache.",
                    recorder.num_cached_prompt_tokens);
  writer.AddCounter("caravan_generated_tokens_total", "Output tokens.", totals.generated_tokens());
  writer.AddCounter("caravan_computed_tokens_total", "Tokens computed by the model.",
                    totals.computed_tokens());
  writer.AddCounter("caravan_recomputed_tokens_total", "Tokens computed again after a pause.",
                    totals.recomputed_tokens());
  writer.AddCounter("caravan_drafted_tokens_total", "Draft tokens proposed.",
                    totals.drafted_tokens());
  writer.AddCounter("caravan_accepted_tokens_total", "Draft tokens accepted.",
                    totals.accepted_tokens());
  writer.AddCounter("caravan_model_drafted_tokens_total",
                    "Draft tokens that the draft model proposed.", totals.model_drafted_tokens());
  writer.AddCounter("caravan_model_accepted_tokens_total",
                    "Accepted tokens that the draft model proposed.",
                    totals.model_accepted_tokens());

  writer.AddHistogram("caravan_queue_time_seconds", "From a request's arrival to its first step.",
                      recorder.queue_time);
  writer.AddHistogram("caravan_time_to_first_token_seconds",
                      "From a request's arrival to its first token.", recorder.time_to_first_token);
  writer.AddHistogram("caravan_time_between_tokens_seconds",
                      "From one token of an output to the next.", recorder.time_between_tokens);
  writer.AddHistogram("caravan_step_time_seconds", "One step, with its scheduling.",
                      recorder.step_time);
  writer.AddHistogram("caravan_e2e_request_latency_seconds",
                      "From a successful request's arrival to its last token.",
                      recorder.end_to_end_latency);
  writer.AddHistogram("caravan_request_prompt_tokens", "A successful request's prompt length.",
                      recorder.prompt_length);
  writer.AddHistogram("caravan_request_output_tokens",
                      "A successful request's output length, summed over its sequences.",
                      recorder.output_length);
}

void WriteTenantMetrics(FamilyWriter& writer, const TenantCounters& tenant_counters) {
  const auto counters_by_label = tenant_counters.GetCountersByLabel();
  const auto add_tenant_counter = [&](const char* name, const char* help, auto member) {
    std::vector<Series> series;
    for (const auto& [label, counters] : *counters_by_label) {
      series.emplace_back(label.c_str(), (*counters).*member);
    }
    writer.AddLabeledFamily(MetricType::Counter, name, help, "tenant", series);
  };
  add_tenant_counter("caravan_tenant_prompt_tokens_total",
                     "Prompt tokens of a tenant's requests that produced a first token.",
                     &TokenCounters::num_prompt_tokens);
  add_tenant_counter("caravan_tenant_cached_prompt_tokens_total",
                     "A tenant's prompt tokens found in the KV cache.",
                     &TokenCounters::num_cached_prompt_tokens);
  add_tenant_counter("caravan_tenant_generated_tokens_total", "A tenant's output tokens.",
                     &TokenCounters::num_generated_tokens);
}

void WriteCacheMetrics(FamilyWriter& writer, const v1::KvCacheStats& cache) {
  const auto add_tier_gauge = [&](const char* name, const char* help, auto getter) {
    writer.AddLabeledFamily(MetricType::Gauge, name, help, "tier",
                            {{"device", (cache.device().*getter)()},
                             {"host", (cache.host().*getter)()},
                             {"disk", (cache.disk().*getter)()}});
  };
  add_tier_gauge("caravan_kv_max_blocks", "The size of the tier.", &v1::TierStats::max_blocks);
  add_tier_gauge("caravan_kv_used_blocks", "Blocks referenced by a sequence.",
                 &v1::TierStats::used_blocks);
  add_tier_gauge("caravan_kv_cached_blocks", "Free blocks whose contents can be reused.",
                 &v1::TierStats::cached_blocks);
  writer.AddGauge("caravan_kv_reserved_blocks", "Free blocks reserved by running sequences.",
                  cache.reserved_blocks());
  writer.AddCounter("caravan_kv_new_blocks_total", "Blocks allocated empty.", cache.new_blocks());
  writer.AddCounter("caravan_kv_reused_blocks_total",
                    "Blocks found in the cache at a request's first admission.",
                    cache.reused_blocks());
  writer.AddCounter("caravan_kv_missed_blocks_total",
                    "Blocks not found in the cache at a request's first admission.",
                    cache.missed_blocks());
  writer.AddCounter("caravan_kv_offloaded_blocks_total", "Blocks moved to the host tier.",
                    cache.offloaded_blocks());
  writer.AddCounter("caravan_kv_onboarded_blocks_total", "Blocks moved back from the host tier.",
                    cache.onboarded_blocks());
}

void WriteExternalTierMetrics(FamilyWriter& writer, const v1::KvCacheStats& cache) {
  const auto add_load_counter = [&](const char* name, const char* help, auto getter) {
    writer.AddLabeledFamily(
        MetricType::Counter, name, help, "tier",
        {{"disk", (cache.disk_loads().*getter)()}, {"peer", (cache.peer_loads().*getter)()}});
  };
  add_load_counter("caravan_kv_loaded_blocks_total", "Blocks loaded from the tier.",
                   &v1::LoadStats::loaded_blocks);
  add_load_counter("caravan_kv_failed_loads_total",
                   "Loads that ended at a missing or invalid block.", &v1::LoadStats::failed_loads);
  add_load_counter("caravan_kv_timed_out_loads_total", "Loads that were slower than recomputation.",
                   &v1::LoadStats::timed_out_loads);
  writer.AddCounter("caravan_kv_disk_written_blocks_total", "Blocks written to the disk tier.",
                    cache.disk_written_blocks());
  writer.AddCounter("caravan_kv_disk_write_errors_total", "Blocks that could not be written.",
                    cache.disk_write_errors());
}

}  // namespace

std::vector<MetricFamily> BuildMetricFamilies(const std::string& model_name,
                                              const v1::IterationStats& stats,
                                              const MetricsRecorder& recorder,
                                              const MemoryBudget& memory_budget) {
  std::vector<MetricFamily> families;
  FamilyWriter writer(families, {{"model", model_name}});
  WriteRequestMetrics(writer, stats, recorder);
  WriteStepMetrics(writer, stats.totals(), recorder);
  WriteTenantMetrics(writer, recorder.tenant_counters);
  WriteCacheMetrics(writer, stats.kv_cache());
  WriteExternalTierMetrics(writer, stats.kv_cache());
  WriteKvEventMetrics(writer, recorder.kv_events);
  WriteMemoryMetrics(writer, "caravan_memory_bytes", "kind", stats.memory());
  writer.AddGauge("caravan_open_bytes",
                  "Memory charged for the requests, responses and subscriptions of all tenants.",
                  memory_budget.GetUsedBytes());
  writer.AddGauge("caravan_max_open_bytes", "The limit on caravan_open_bytes.",
                  memory_budget.max_total_bytes());
  writer.AddCounter("caravan_dropped_log_lines_total",
                    "Log lines discarded because standard error was blocked or closed.",
                    CountDroppedLogLines());
  // Triton's `version` is that of the model, and Caravan serves only one.
  WriteTritonGauges({families, {{"model", model_name}, {"version", "1"}}}, stats);
  return families;
}

}  // namespace caravan
