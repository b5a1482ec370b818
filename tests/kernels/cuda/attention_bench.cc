// Prints the microseconds that one layer's attention takes. The arguments are the fields of
// AttentionCase, and the number of launches in each measurement.

#include <algorithm>
#include <iostream>

#include "base/clock.h"
#include "tests/kernels/cuda/attention_workload.h"

int main(int argc, char** argv) {
  if (argc != 9) {
    std::cerr << "usage: attention_bench HEADS KV_HEADS HEAD_SIZE SEQUENCES QUERY_TOKENS CONTEXT "
                 "PREFIX LAUNCHES\n";
    return 1;
  }
  int arguments[8];
  std::transform(argv + 1, argv + argc, arguments,
                 [](const char* text) { return std::stoi(text); });
  const int num_launches = arguments[7];
  caravan::AttentionWorkload workload({arguments[0], arguments[1], arguments[2], arguments[3],
                                       arguments[4], arguments[5], arguments[6]});
  const caravan::Batch batch = workload.MakeAttentionBatch();
  absl::Duration min_duration = absl::InfiniteDuration();
  for (int repetition = 0; repetition < 5; ++repetition) {
    const absl::Time start_time = caravan::GetMonotonicTime();
    workload.RunAttention(batch, num_launches);
    min_duration = std::min(min_duration, caravan::GetMonotonicTime() - start_time);
  }
  std::cout << absl::ToDoubleMicroseconds(min_duration / num_launches) << "\n";
}
