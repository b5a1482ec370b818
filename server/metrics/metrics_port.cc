#include "server/metrics/metrics_port.h"

#include "prometheus/text_serializer.h"
#include "server/api/control/messages.h"
#include "server/metrics/families.h"

namespace caravan {

MetricsPort::MetricsPort(const LoadedModel& model, const Engine& engine,
                         const MetricsRecorder& recorder, const MemoryBudget& memory_budget)
    : model_(model),
      engine_(engine),
      recorder_(recorder),
      memory_budget_(memory_budget),
      listener_({}, CreateSynchronousExchangeFactory(
                        std::bind_front(&MetricsPort::HandleRequest, this))) {}

HttpResponse MetricsPort::HandleRequest(const HttpRequest& request) const {
  if (request.method != "GET" || (request.path != "/metrics" && request.path != "/metrics/")) {
    return {.status_code = 404, .body = "this port serves only GET /metrics\n"};
  }
  const v1::IterationStats stats = BuildStatsMessage(
      engine_.stats_history().GetLatest(), MeasureMemoryUsage(*model_.sharded_model), model_);
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = prometheus::TextSerializer().Serialize(
              BuildMetricFamilies(model_.name, stats, recorder_, memory_budget_))};
}

}  // namespace caravan
