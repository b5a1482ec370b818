#include <atomic>
#include <latch>
#include <thread>

#include "absl/strings/str_format.h"
#include "scheduler/constraints/sequence_matcher.h"
#include "scheduler/constraints/worker_pool.h"
#include "tests/scheduler/constraints/grammar_fixture.h"
#include "tests/support/testing.h"

namespace caravan {
namespace {

// Compiling the returned regex takes seconds, and allocates over 10 MB.
Constraint CreateExpensiveConstraint() {
  std::string pattern;
  for (int i = 0; i < 2000; ++i) absl::StrAppendFormat(&pattern, "(.%d|[a-z]){1,100}", i);
  return {Constraint::Kind::kRegex, pattern};
}

// The number of parser states grows with each token.
const Constraint kAmbiguousConstraint = {Constraint::Kind::kGrammar,
                                         R"(root ::= a  a ::= a a a | a a | "a")"};

// Returns the first error of a matcher that consumes the letter a.
absl::Status MatchUntilError(const GrammarLimits& limits, ChargeFactory create_charge = nullptr) {
  SequenceMatcher matcher(CompileTestConstraint(kAmbiguousConstraint, limits).value(),
                          {.grammar_source = TranslateTestConstraint(kAmbiguousConstraint).value(),
                           .create_memory_charge = std::move(create_charge)});
  for (int i = 0; i < 5000 && matcher.GetError().ok(); ++i) {
    matcher.RecordToken('a');
    matcher.PrepareJob(/*needs_masks=*/true);
    matcher.RunJob(ContinueWithoutYielding);
  }
  return matcher.GetError();
}

absl::Status LimitChargeToOneMebibyte(int64_t num_bytes) {
  return num_bytes <= 1 << 20 ? absl::OkStatus() : absl::ResourceExhaustedError("over the quota");
}

TEST(GrammarLimitsTest, ACompilationStopsAtEachLimit) {
  const Constraint constraint = CreateExpensiveConstraint();
  EXPECT_ERROR(CompileTestConstraint(constraint, {.max_compile_cpu_time = absl::Milliseconds(5)}),
               kInvalidArgument, "CPU time limit of 5ms");
  EXPECT_ERROR(CompileTestConstraint(constraint, {.max_compile_bytes = 4 << 20}), kInvalidArgument,
               "memory limit of 4194304 bytes");
  EXPECT_ERROR(CompileTestConstraint(constraint, {}, LimitChargeToOneMebibyte), kResourceExhausted,
               "over the quota");
  EXPECT_ERROR(
      CompileTestConstraint(constraint, {}, nullptr, [] { return absl::CancelledError("yield"); }),
      kCancelled, "yield");
}

TEST(GrammarLimitsTest, AMatcherStopsAtEachLimit) {
  EXPECT_ERROR(MatchUntilError({.max_step_cpu_time = absl::Milliseconds(1)}), kInvalidArgument,
               "constraint cannot match the output: the grammar exceeds the CPU time limit");
  EXPECT_ERROR(MatchUntilError({.max_matcher_bytes = 1 << 20}), kInvalidArgument, "memory limit");
  EXPECT_ERROR(MatchUntilError({}, [] -> ChargeResizer { return LimitChargeToOneMebibyte; }),
               kResourceExhausted, "over the quota");
}

TEST(GrammarLimitsTest, ACompiledGrammarKeepsAChargeOfItsSize) {
  int64_t num_charged_bytes = 0;
  const auto grammar =
      CompileTestConstraint({Constraint::Kind::kJsonObject}, {}, [&](int64_t num_bytes) {
        num_charged_bytes = num_bytes;
        return absl::OkStatus();
      });
  ASSERT_OK(grammar);
  EXPECT_GT(num_charged_bytes, 10'000);
  EXPECT_EQ(num_charged_bytes, (*grammar)->num_bytes());
}

// With small frames, ThreadSanitizer's shadow call stack would overflow before the thread's stack.
int RecurseWithAllocations(int depth) {
  const std::vector<int> values(1, depth);
  std::array<volatile int, 256> frame_padding{};
  return depth < 0 ? 0 : RecurseWithAllocations(depth + 1) + values.front() + frame_padding.back();
}

TEST(ResourceMeterTest, InterruptsARecursionBeforeTheStackOverflows) {
  std::jthread([] {
    ResourceMeter meter(/*max_bytes=*/1 << 30, nullptr);
    EXPECT_ERROR(meter.RunFunction([] { RecurseWithAllocations(0); }, absl::InfiniteDuration(),
                                   ContinueWithoutYielding),
                 kInvalidArgument, "nested too deeply");
    EXPECT_EQ(meter.num_bytes(), 0);
  });
}

void PostJob(GrammarWorkerPool& pool, const std::string& queue_name,
             std::move_only_function<void(YieldFunction)> run) {
  std::vector<GrammarJob> jobs;
  jobs.push_back({queue_name, std::move(run)});
  pool.PostJobs(std::move(jobs));
}

TEST(GrammarWorkerPoolTest, EndlessJobsOfOneQueueDoNotStarveAnother) {
  std::atomic<int> num_started_jobs = 0;
  std::latch long_jobs_started(GrammarWorkerPool::kMaxLongJobsPerQueue);
  std::latch other_jobs_ended(2);
  GrammarWorkerPool pool(/*concurrency=*/1);
  for (int i = 0; i < 10; ++i) {
    PostJob(pool, "a", [&](YieldFunction yield) {
      if (++num_started_jobs <= GrammarWorkerPool::kMaxLongJobsPerQueue)
        long_jobs_started.count_down();
      while (yield().ok()) std::this_thread::yield();
    });
  }
  long_jobs_started.wait();
  PostJob(pool, "b", [&](YieldFunction) { other_jobs_ended.count_down(); });
  PostJob(pool, "c", [&](YieldFunction yield) {
    for (int i = 0; i < 20; ++i) EXPECT_OK(yield());
    other_jobs_ended.count_down();
  });
  other_jobs_ended.wait();
  pool.Stop();
  EXPECT_EQ(num_started_jobs, GrammarWorkerPool::kMaxLongJobsPerQueue);
}

TEST(GrammarWorkerPoolTest, ServesQueuesRoundRobin) {
  std::string order;
  std::latch jobs_ended(5);
  GrammarWorkerPool pool(/*concurrency=*/1);
  std::vector<GrammarJob> jobs;
  for (const char name : std::string("aaabb")) {
    jobs.push_back({std::string(1, name), [&, name](YieldFunction) {
                      order += name;
                      jobs_ended.count_down();
                    }});
  }
  pool.PostJobs(std::move(jobs));
  jobs_ended.wait();
  pool.Stop();
  EXPECT_EQ(order, "ababa");
}

}  // namespace
}  // namespace caravan
