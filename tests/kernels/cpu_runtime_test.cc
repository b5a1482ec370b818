#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/runtime/arena.h"
#include "kernels/cpu/runtime/peak_rates.h"
#include "tests/support/testing.h"

namespace caravan::cpu {
namespace {

TEST(ArenaTest, CommitsPagesOnFirstAccess) {
  constexpr size_t kNumBytes = size_t{4} << 30;
  Arena arena;
  char* const memory = arena.Allocate<char>(kNumBytes).value();
  memory[kNumBytes / 2] = 1;
  std::vector<unsigned char> residency(kNumBytes / getpagesize());
  ASSERT_EQ(mincore(memory, kNumBytes, residency.data()), 0);
  const size_t num_resident_pages = std::ranges::count(residency, 1);
  EXPECT_GT(num_resident_pages, 0);
  EXPECT_LT(num_resident_pages, residency.size() / 4);
}

TEST(PeakRatesTest, MeasuresPositiveBandwidthAndFlops) {
  const PeakRates rates = MeasurePeakRates().value();
  for (const double rate : {rates.bytes_per_second, rates.operations_per_second}) {
    EXPECT_TRUE(std::isfinite(rate) && rate > 0) << rate;
  }
}

}  // namespace
}  // namespace caravan::cpu
