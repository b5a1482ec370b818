#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kvcache/events/event_log.h"
#include "kvcache/events/level_merger.h"
#include "model/runner.h"
#include "model/tokenizer/tokenizer.h"
#include "scheduler/request_params.h"
#include "scheduler/scheduler.h"
#include "server/engine/grammar_cache.h"
#include "server/engine/output_thread.h"
#include "server/engine/request_output.h"
#include "server/engine/stats_history.h"

namespace caravan {

// Each callback is optional and must not block.
struct EngineCallbacks {
  // Called on the engine thread.
  std::function<void(const absl::Status&)> on_failure;  // The runner failed, and the engine stops.
  std::function<void()> on_stats;                       // stats_history() has a new iteration.
  std::function<void()> on_events;                      // event_log() has new batches.

  // Called on the output thread for every request's output, before the request's own callback.
  OutputCallback on_output;
};

// Runs a Scheduler on the engine thread and an OutputProcessor on the output thread. Both threads
// sleep while there is no work. Thread-safe.
class Engine {
 public:
  // `runner` and `tokenizer` must outlive the engine; `tokenizer` may be null.
  Engine(const SchedulerOptions& options, Runner& runner, const Tokenizer* tokenizer,
         EngineCallbacks callbacks);
  ~Engine() { Stop(); }

  // A request with a grammar is scheduled once that is compiled, or ends with the compiler's error.
  // A stopped engine rejects the request and never calls `on_output`. `memory_charge` is released
  // after the scheduler has freed the request's state.
  absl::StatusOr<RequestId> SubmitRequest(RequestParams params, OutputCallback on_output,
                                          std::shared_ptr<const void> memory_charge = nullptr);

  // The request ends with CANCELLED before the next iteration, unless it has already ended.
  void CancelRequest(RequestId id);

  // Blocks until the current iteration ends.
  absl::StatusOr<std::vector<SequenceState>> GetSequenceStates(
      const SequenceStateQuery& query = {});

  // Evicts the unreferenced cached blocks of `tenant`, or of all tenants, and returns their count.
  // Blocks until the current iteration ends and their files are deleted.
  absl::StatusOr<int> ClearCache(std::optional<absl::string_view> tenant = std::nullopt);

  // Runs on the engine thread between iterations, where it may use the runner. Returns true if it
  // changed state that the stats report.
  using Task = std::move_only_function<bool()>;

  // A stopped engine rejects the task.
  absl::Status PostTask(Task task);
  absl::Status PostTaskAndWait(absl::FunctionRef<bool()> task);

  // Ends every request with UNAVAILABLE, and returns after their last callbacks.
  void Stop();

  // OK while the engine accepts requests; otherwise the status that rejects them.
  absl::Status GetStatus() const;

  // Returns a counter that increases with each iteration, or nullopt while the engine is idle.
  std::optional<int64_t> GetLoopCount() const;

  const StatsHistory& stats_history() const { return stats_history_; }
  EventLog& event_log() { return event_log_; }

 private:
  struct CompilingRequest {
    std::unique_ptr<Request> request;
    std::shared_ptr<void> subscription;  // From GrammarCache::RequestGrammar.
  };

  // These run on the engine thread.
  void AddRequest(std::unique_ptr<Request> request);
  void EndCompilation(RequestId id, const GrammarCache::Result& grammar);
  void AbortAllRequests(const absl::Status& reason);

  void PostFeedback(OutputFeedback feedback);
  void CloseTaskQueue(const absl::Status& reason);

  void RunLoop();
  bool WaitForTasks(std::unique_lock<std::mutex>& lock);
  void RunIteration();
  std::vector<KvEvent> TakeEvents();
  void PublishEvents();
  void PublishOutput();

  const Tokenizer* const tokenizer_;
  const EngineCallbacks callbacks_;
  const ExternalTierOptions external_tiers_;
  std::atomic<RequestId> next_request_id_ = 0;
  GrammarWorkerPool grammar_workers_;
  // These four are accessed only by engine_thread_.
  GrammarCache grammar_cache_;
  absl::flat_hash_map<RequestId, CompilingRequest> compiling_requests_;
  Scheduler scheduler_;
  std::optional<LevelMerger> level_merger_;  // Set if there is a disk tier.
  StatsHistory stats_history_;
  EventLog event_log_;

  // Guards the members through status_. ThreadSanitizer cannot instrument absl::Mutex in a shared
  // library.
  mutable std::mutex mutex_;
  std::condition_variable task_available_;
  bool is_sleeping_ = false;
  int64_t loop_count_ = 0;
  std::vector<Task> task_queue_;
  absl::Status status_;

  OutputThread output_thread_;
  std::thread engine_thread_;
};

}  // namespace caravan
