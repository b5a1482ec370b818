#include "server/server.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/spdlog.h"
#include "base/status.h"
#include "server/access/authentication.h"
#include "server/api/control/service.h"
#include "server/api/inference/service.h"
#include "server/api/openai/service.h"
#include "server/api/service_context.h"
#include "server/api/trtllm/service.h"
#include "server/engine/watchdog.h"
#include "server/grpc/grpc_port.h"
#include "server/heap_trimmer.h"
#include "server/http/openai_port.h"
#include "server/kv_events/zmq_publisher.h"
#include "server/kv_tiers/peer_tier.h"
#include "server/metrics/metrics_port.h"
#include "server/open_memory_limit.h"

namespace caravan {

namespace {

std::vector<std::shared_ptr<PeerTier>> AddPeerTiers(const ClientCredentials& credentials,
                                                    LoadedModel& model) {
  ExternalTierOptions& options = model.scheduler_options.external_tiers;
  std::vector<std::shared_ptr<PeerTier>> peers;
  peers.reserve(model.kv_peers.size());
  for (const std::string& address : model.kv_peers) {
    peers.push_back(std::make_shared<PeerTier>(address, credentials, model.kv_fingerprint,
                                               options.directory->memory().block_bytes));
  }
  options.tiers.append_range(peers);
  return peers;
}

}  // namespace

// Members are destroyed in reverse order: the ports first, and then the services, `engine` and
// `model` that their RPCs use.
struct Server::Components {
  Components(LoadedModel loaded_model, ServerOptions server_options, FailureCallback on_failure)
      : model(std::move(loaded_model)),
        options(std::move(server_options)),
        on_failure(std::move(on_failure)),
        peers(AddPeerTiers(options.security.kv_peer, model)),
        engine(model.scheduler_options, *model.runner, model.tokenizer.get(),
               MakeEngineCallbacks()) {
    UpdateTenantLabels(options.security);
  }

  EngineCallbacks MakeEngineCallbacks() {
    return {.on_failure = [this](const absl::Status& status) { HandleFailure(status); },
            .on_stats =
                [this] {
                  recorder.RecordIteration(engine.stats_history().GetLatest());
                  stats_notifier.NotifyAsync();
                },
            .on_events =
                [this] {
                  kv_event_notifier.NotifyAsync();
                  if (kv_event_publisher != nullptr) kv_event_publisher->NotifyAsync();
                },
            .on_output = [this](const RequestOutput& output) { recorder.RecordOutput(output); }};
  }

  absl::StatusOr<ListenAddresses> ListenOnAllPorts() {
    ListenAddresses bound_addresses;
    // Precedes the ports, because the engine thread reads `kv_event_publisher` once it has
    // requests.
    RETURN_IF_ERROR(StartKvEventPublisher(bound_addresses));
    ASSIGN_OR_RETURN(bound_addresses.client,
                     client_port.Listen(options.listen.client, {&inference_service}));
    ASSIGN_OR_RETURN(bound_addresses.control, ListenOnControlPort());
    const absl::StatusOr<std::string> metrics_address = metrics_port.Listen(options.listen.metrics);
    RETURN_IF_ERROR(WithContext("`listen.metrics`", metrics_address.status()));
    bound_addresses.metrics = *metrics_address;
    if (!options.listen.http.empty()) {
      const absl::StatusOr<std::string> http_address =
          http_port.emplace(client_policy, openai_service).Listen(options.listen.http);
      RETURN_IF_ERROR(WithContext("`listen.http`", http_address.status()));
      bound_addresses.http = *http_address;
    }
    return bound_addresses;
  }

  absl::Status StartKvEventPublisher(ListenAddresses& bound_addresses) {
    if (options.listen.kv_events.empty()) return absl::OkStatus();
    const ZmqPublisherOptions publisher_options = {
        .listen = options.listen,
        .topic = options.kv_events_topic.empty() ? "kv@" + model.name : options.kv_events_topic,
        .use_sha256_cbor = options.kv_events_use_sha256_cbor,
        .include_salts = options.kv_events_include_salts,
        .buffer_blocks = model.scheduler_options.event_buffer_blocks,
        .stall_timeout = absl::Seconds(options.stall_timeout_seconds)};
    ASSIGN_OR_RETURN(kv_event_publisher, ZmqPublisher::Start(publisher_options, engine.event_log(),
                                                             recorder.kv_events, bound_addresses));
    return absl::OkStatus();
  }

  // Returns "" if the port stays closed.
  absl::StatusOr<std::string> ListenOnControlPort() {
    if (!options.security.AllowsControlPort()) {
      if (!model.kv_transfer_address.empty()) {
        return InvalidArgument(
            "`kv_transfer_address` needs the control port, which is closed because it would bypass "
            "the client port's credentials; set `control_keys_file` or `control_client_ca_file`");
      }
      spdlog::warn(
          "The control port is closed, because it would bypass the client port's credentials. To "
          "open it, set `control_keys_file`, `control_client_ca_file` or `trusted_network`");
      return "";
    }
    return control_port.Listen(options.listen.control, {&control_service, &trtllm_service});
  }

  void UpdateTenantLabels(const SecurityConfig& security) {
    std::vector<TenantIdentity> tenants = security.control.api_keys.ListNamedTenants();
    tenants.append_range(security.client.api_keys.ListNamedTenants());
    recorder.tenant_counters.SetNamedTenants(tenants);
  }

  absl::Status ReloadCredentials() {
    const absl::MutexLock lock(&reload_mutex);
    absl::StatusOr<SecurityConfig> security = ReloadSecurityConfig(options.security.options);
    if (!security.ok()) {
      spdlog::error("Cannot reload the credentials, so the previous ones stay in use: {}",
                    std::string(security.status().message()));
      return security.status();
    }
    UpdateTenantLabels(*security);
    client_authenticator.ReplaceCredentials(security->client);
    control_authenticator.ReplaceCredentials(security->control);
    for (const std::shared_ptr<PeerTier>& peer : peers) peer->ReplaceCredentials(security->kv_peer);
    spdlog::info("Reloaded the credentials: {} client keys, {} control keys{}",
                 security->client.api_keys.num_keys(), security->control.api_keys.num_keys(),
                 security->client.tls_identity ? " and the TLS certificates" : "");
    return absl::OkStatus();
  }

  void StartWatchdog() {
    watchdog.emplace(engine, absl::Seconds(options.step_timeout_seconds), [this] {
      HandleFailure(absl::UnavailableError(absl::StrFormat(
          "a step has hung, or takes longer than the `step_timeout_seconds` of %g s",
          options.step_timeout_seconds)));
    });
  }

  void StopAdmitting() {
    client_port.StopAdmitting();
    control_port.StopAdmitting();
  }

  void HandleFailure(const absl::Status& status) {
    if (has_failed.exchange(true)) return;
    StopAdmitting();
    if (on_failure) on_failure(status);
  }

  LoadedModel model;
  const ServerOptions options;
  const FailureCallback on_failure;
  std::atomic<bool> has_failed = false;
  absl::Mutex reload_mutex;
  Authenticator client_authenticator{options.security.client};
  Authenticator control_authenticator{options.security.control};
  CallNotifier stats_notifier;
  CallNotifier kv_event_notifier;
  MemoryBudget memory_budget{options.quota.max_open_bytes, *options.quota.max_total_open_bytes};
  HeapTrimmer heap_trimmer{memory_budget};
  MetricsRecorder recorder;
  const std::vector<std::shared_ptr<PeerTier>> peers;
  Engine engine;
  const ServiceContext context = {model, engine, stats_notifier, kv_event_notifier};

  std::unique_ptr<ZmqPublisher> kv_event_publisher;

  InferenceService inference_service{context};
  ControlService control_service{context};
  TrtllmService trtllm_service{context};
  OpenAiService openai_service{model, engine};

  // `control_policy` has a higher `max_fd_fraction`, so operators can connect when clients are at
  // their file descriptor limit.
  CallPolicy client_policy{client_authenticator, options, memory_budget, recorder.rejected_calls,
                           /*max_fd_fraction=*/0.8};
  CallPolicy control_policy{control_authenticator, options, memory_budget, recorder.rejected_calls,
                            /*max_fd_fraction=*/0.9};
  GrpcPort client_port{client_policy};
  GrpcPort control_port{control_policy};
  std::optional<OpenAiPort> http_port;
  MetricsPort metrics_port{model, engine, recorder, memory_budget};
  std::optional<Watchdog> watchdog;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(LoadedModel model, ServerOptions options,
                                                      FailureCallback on_failure) {
  if (!options.quota.max_total_open_bytes) {
    ASSIGN_OR_RETURN(options.quota.max_total_open_bytes, ComputeDefaultTotalOpenBytes(model));
  }
  spdlog::info("Open requests may use {} MiB in total, and {} MiB for one tenant",
               *options.quota.max_total_open_bytes >> 20, options.quota.max_open_bytes >> 20);
  std::unique_ptr<Server> server(new Server());
  server->components_ =
      std::make_unique<Components>(std::move(model), std::move(options), std::move(on_failure));
  ASSIGN_OR_RETURN(server->addresses_, server->components_->ListenOnAllPorts());
  server->components_->StartWatchdog();
  return server;
}

Server::~Server() {
  StopAdmitting();
  components_->engine.Stop();
  components_->stats_notifier.WakeAllCalls();
  components_->kv_event_notifier.WakeAllCalls();
}

IterationStats Server::GetLatestStats() const {
  return components_->engine.stats_history().GetLatest();
}

absl::Status Server::ReloadCredentials() { return components_->ReloadCredentials(); }

void Server::StopAdmitting() { components_->StopAdmitting(); }

int Server::CountOpenRequests() const {
  return components_->client_policy.admission().CountOpenGenerations() +
         components_->control_policy.admission().CountOpenGenerations();
}

absl::Time Server::GetLastRequestTime() const {
  return std::max(components_->client_policy.admission().GetLastGenerationTime(),
                  components_->control_policy.admission().GetLastGenerationTime());
}

}  // namespace caravan
