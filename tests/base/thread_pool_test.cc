#include "base/thread_pool.h"

#include <atomic>
#include <vector>

#include "tests/support/testing.h"

namespace caravan {
namespace {

TEST(ThreadPoolTest, RunsEachTaskOnceAndSeriallyPerWorker) {
  for (const int num_threads : {1, 2, 5}) {
    ThreadPool pool(num_threads);
    std::vector<std::atomic<bool>> is_busy(num_threads);
    for (int iteration = 0; iteration < 3000; ++iteration) {
      std::vector<int> run_counts(iteration % 23);
      pool.ParallelFor(std::ssize(run_counts), [&](int task_index, int worker_index) {
        EXPECT_FALSE(is_busy[worker_index].exchange(true));
        ++run_counts[task_index];
        is_busy[worker_index] = false;
      });
      ASSERT_THAT(run_counts, testing::Each(1));
    }
  }
}

}  // namespace
}  // namespace caravan
