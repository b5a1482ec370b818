#include "server/engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <future>
#include <ranges>
#include <utility>

#include "base/status.h"
#include "base/system_limits.h"
#include "base/timed_wait.h"

namespace caravan {
namespace {

// These limits keep a batch of KV events under about 100 KiB, because each subscriber's call
// buffers one batch.
constexpr int kMaxEventBatchTokens = 1 << 14;
constexpr int kMaxEventBatchBlocks = 512;

}  // namespace

Engine::Engine(const SchedulerOptions& options, Runner& runner, const Tokenizer* tokenizer,
               EngineCallbacks callbacks)
    : tokenizer_(tokenizer),
      callbacks_(std::move(callbacks)),
      external_tiers_(options.external_tiers),
      grammar_workers_(std::clamp(CountUsableCores() / 4, 1, 8)),
      grammar_cache_(std::bind_front(&GrammarWorkerPool::PostJobs, &grammar_workers_),
                     [this](std::move_only_function<void()> task) {
                       PostTask([task = std::move(task)] mutable {
                         task();
                         return true;
                       }).IgnoreError();  // A stopped engine aborts every request.
                     }),
      scheduler_(options, runner, GetMonotonicTime,
                 std::bind_front(&GrammarWorkerPool::PostJobs, &grammar_workers_)),
      stats_history_(scheduler_.GetStats()),
      event_log_(
          options.event_buffer_blocks,
          std::min(kMaxEventBatchBlocks, kMaxEventBatchTokens / options.cache.tokens_per_block)),
      output_thread_([this](OutputFeedback feedback) { PostFeedback(std::move(feedback)); }) {
  if (const int num_disk_blocks = scheduler_.GetStats().external_tiers.disk.num_blocks) {
    level_merger_.emplace(num_disk_blocks);
  }
  event_log_.AppendEvents(TakeEvents());
  if (external_tiers_.directory != nullptr) {
    external_tiers_.directory->SetWakeCallback(
        [this] { PostTask([] { return true; }).IgnoreError(); });
  }
  engine_thread_ = std::thread([this] { RunLoop(); });
  pthread_setname_np(engine_thread_.native_handle(), "engine");
}

absl::StatusOr<RequestId> Engine::SubmitRequest(RequestParams params, OutputCallback on_output,
                                                std::shared_ptr<const void> memory_charge) {
  const RequestId id = next_request_id_++;
  auto request = std::make_unique<Request>(id, std::move(params), std::move(memory_charge));
  auto builder = std::make_unique<RequestOutputBuilder>(
      *request, tokenizer_, [this, on_output = std::move(on_output)](const RequestOutput& output) {
        if (callbacks_.on_output) callbacks_.on_output(output);
        on_output(output);
      });
  RETURN_IF_ERROR(
      PostTask([this, request = std::move(request), builder = std::move(builder)] mutable {
        output_thread_.AddRequest(std::move(builder));
        AddRequest(std::move(request));
        return true;
      }));
  return id;
}

void Engine::AddRequest(std::unique_ptr<Request> request) {
  if (request->params().grammar_source == nullptr) return scheduler_.AddRequest(std::move(request));
  const RequestId id = request->id();
  CompilingRequest& entry = compiling_requests_[id];
  entry.request = std::move(request);
  const RequestParams& params = entry.request->params();
  if (auto grammar = grammar_cache_.FindGrammar(params))
    return EndCompilation(id, std::move(grammar));
  entry.subscription = grammar_cache_.RequestGrammar(
      params,
      [this, id, field = params.grammar_source->field](const GrammarCache::Result& grammar) {
        EndCompilation(id, grammar.ok()
                               ? grammar
                               : WithContext(field + " cannot be compiled", grammar.status()));
      });
}

// A request that fails also passes through the scheduler, which reports and counts it.
void Engine::EndCompilation(RequestId id, const GrammarCache::Result& grammar) {
  std::unique_ptr<Request> request = std::move(compiling_requests_.extract(id).mapped().request);
  if (grammar.ok()) request->SetGrammar(*grammar);
  scheduler_.AddRequest(std::move(request));
  if (!grammar.ok()) scheduler_.AbortRequest(id, grammar.status());
}

void Engine::CancelRequest(RequestId id) {
  PostTask([this, id] {
    const absl::Status reason = absl::CancelledError("the client cancelled the request");
    if (compiling_requests_.contains(id)) {
      EndCompilation(id, reason);
      return true;
    }
    const bool was_idle = scheduler_.is_idle();
    scheduler_.AbortRequest(id, reason);
    return !was_idle;
  }).IgnoreError();  // A stopped engine aborts every request.
}

absl::StatusOr<std::vector<SequenceState>> Engine::GetSequenceStates(
    const SequenceStateQuery& query) {
  std::vector<SequenceState> states;
  RETURN_IF_ERROR(PostTaskAndWait([&] {
    states = scheduler_.GetSequenceStates(query);
    return false;
  }));
  return states;
}

absl::StatusOr<int> Engine::ClearCache(std::optional<absl::string_view> tenant) {
  int num_evicted_blocks = 0;
  RETURN_IF_ERROR(PostTaskAndWait([&] {
    num_evicted_blocks = scheduler_.EvictCachedBlocks(tenant);
    PublishEvents();
    return true;
  }));
  for (const std::shared_ptr<ExternalTier>& tier : external_tiers_.tiers) {
    num_evicted_blocks += tier->EvictBlocks(tenant);
  }
  return num_evicted_blocks;
}

void Engine::Stop() {
  CloseTaskQueue(absl::UnavailableError("the server is shutting down"));
  if (engine_thread_.joinable()) engine_thread_.join();
  if (external_tiers_.directory != nullptr) external_tiers_.directory->SetWakeCallback(nullptr);
  grammar_workers_.Stop();
  grammar_cache_.EvictExpiredGrammars(absl::InfiniteFuture());
  output_thread_.Stop();
}

absl::Status Engine::GetStatus() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

std::optional<int64_t> Engine::GetLoopCount() const {
  const std::scoped_lock lock(mutex_);
  return is_sleeping_ && task_queue_.empty() ? std::nullopt : std::optional(loop_count_);
}

absl::Status Engine::PostTask(Task task) {
  const std::scoped_lock lock(mutex_);
  if (status_.ok()) task_queue_.push_back(std::move(task));
  task_available_.notify_one();
  return status_;
}

absl::Status Engine::PostTaskAndWait(absl::FunctionRef<bool()> task) {
  std::promise<void> promise;
  const std::future<void> completion = promise.get_future();
  RETURN_IF_ERROR(PostTask([task, promise = std::move(promise)] mutable {
    const bool has_changed_state = task();
    promise.set_value();
    return has_changed_state;
  }));
  completion.wait();
  return absl::OkStatus();
}

// The feedback is queued before the client receives the stop, so any task that the client then
// causes runs after the sequence's blocks have been released.
void Engine::PostFeedback(OutputFeedback feedback) {
  PostTask([this, feedback = std::move(feedback)] {
    scheduler_.ApplyFeedback(feedback);
    return true;
  }).IgnoreError();  // A stopped engine aborts every request.
}

void Engine::CloseTaskQueue(const absl::Status& reason) {
  const std::scoped_lock lock(mutex_);
  status_.Update(reason);
  task_available_.notify_one();
}

void Engine::RunLoop() {
  std::vector<Task> tasks;
  while (true) {
    std::unique_lock lock(mutex_);
    bool has_work = scheduler_.needs_iteration() || !WaitForTasks(lock);
    ++loop_count_;
    tasks.swap(task_queue_);
    const absl::Status engine_status = status_;
    lock.unlock();

    for (Task& task : tasks) has_work |= task();
    tasks.clear();
    grammar_cache_.EvictExpiredGrammars(GetMonotonicTime());
    if (!engine_status.ok()) AbortAllRequests(engine_status);
    PublishOutput();  // Aborts do not wait for the step.
    if (!engine_status.ok()) return;
    if (has_work) RunIteration();
  }
}

void Engine::AbortAllRequests(const absl::Status& reason) {
  for (auto entry = compiling_requests_.begin(); entry != compiling_requests_.end();) {
    EndCompilation(entry++->first, reason);
  }
  scheduler_.AbortAllRequests(reason);
}

// Returns false if a cache's next expiry time or a load's deadline is reached first.
bool Engine::WaitForTasks(std::unique_lock<std::mutex>& lock) {
  is_sleeping_ = true;
  const bool has_tasks =
      WaitUntilDeadline(task_available_, lock,
                        std::min(scheduler_.GetNextDeadline(), grammar_cache_.GetNextExpiryTime()),
                        [this] { return !task_queue_.empty() || !status_.ok(); });
  is_sleeping_ = false;
  return has_tasks;
}

void Engine::RunIteration() {
  if (const absl::Status status = scheduler_.RunIteration(); !status.ok()) {
    CloseTaskQueue(absl::UnavailableError(absl::StrCat("the device failed: ", status.message())));
    if (callbacks_.on_failure) callbacks_.on_failure(status);
    return;
  }
  PublishEvents();
  stats_history_.Append(scheduler_.GetStats());
  if (callbacks_.on_stats) callbacks_.on_stats();
  PublishOutput();
}

std::vector<KvEvent> Engine::TakeEvents() {
  std::vector<KvEvent> memory_events = scheduler_.cache().TakeEvents();
  if (!level_merger_) return memory_events;
  std::vector<KvEvent> disk_events;
  for (const std::shared_ptr<ExternalTier>& tier : external_tiers_.tiers) {
    disk_events.append_range(tier->TakeEvents() | std::views::as_rvalue);
  }
  return level_merger_->MergeEvents(memory_events, disk_events);
}

void Engine::PublishEvents() {
  std::vector<KvEvent> events = TakeEvents();
  if (events.empty()) return;
  event_log_.AppendEvents(std::move(events));
  if (callbacks_.on_events) callbacks_.on_events();
}

void Engine::PublishOutput() {
  SchedulerOutput output = scheduler_.TakeOutput();
  if (!output.empty()) output_thread_.EnqueueOutput(std::move(output));
}

}  // namespace caravan
